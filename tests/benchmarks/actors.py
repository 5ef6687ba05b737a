"""The actor API beside torchmonarch and Ray, on one host. Needs root, for the namespaces.

python -m tests.benchmarks.actors [--python PYTHON_WITH_THE_PEERS] [--rounds N]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

SYSTEMS = ["monarch_slurm", "monarch", "ray"]
MEASUREMENTS = ["calls", "tensors", "deaths", "start"]
PROBE = Path(__file__).with_name("actor_probe.py")
# Each peer at its best, and kept from looking for anything outside the machine.
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1",
}
QUICK_SUPERVISION = {"HYPERACTOR_MESH_SUPERVISION_POLL_FREQUENCY": "100ms"}
ISOLATED = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'ip link set lo up && hostname localhost && "$@"', "sh"]


def measure(python, system, measurement):
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | SETTINGS | {"HOME": home, "TMPDIR": home}
        environment |= QUICK_SUPERVISION if measurement == "deaths" else {}
        environment |= {"PYTHONPATH": str(PROBE.parents[2]), "STARTED_AT": str(time.time())}
        command = [*ISOLATED, python, PROBE, system, measurement]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert "\nRESULT " in done.stdout, f"{system} failed:\n{done.stderr}"
    return json.loads(done.stdout.partition("\nRESULT ")[2].splitlines()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, default=MEASUREMENTS)
    arguments = parser.parse_args()
    figures = defaultdict(lambda: defaultdict(list))
    for measurement in arguments.only * arguments.rounds:
        for system in SYSTEMS:
            for name, value in measure(arguments.python, system, measurement).items():
                figures[name][system].append(value)
    print(
        "| | monarch-slurm | torchmonarch | Ray | ours / the better peer's |\n" + "|---" * 5 + "|"
    )
    for name, by_system in figures.items():
        ours, *peers = (statistics.median(by_system[system]) for system in SYSTEMS)
        better = max(peers) if name.endswith("/s") else min(peers)
        cells = [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (ours, *peers)]
        print(f"| {name} | {' | '.join(cells)} | {ours / better:.2f} |")


if __name__ == "__main__":
    main()
