"""How quickly `--help` and `status` answer, beside `import torch`, on short and on long runs.

The run directories are synthetic: a million steps come with 4,000 saves and 400 recoveries.

python -m tests.benchmarks.commands [--nodes N] [--rounds N]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from monarch_slurm.run.state import CACHE_FILE
from tests.support.run_directories import long_campaign


def seconds(command):
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    ours = [sys.executable, "-m", "monarch_slurm"]
    with tempfile.TemporaryDirectory() as folder:
        short, long = (
            long_campaign(Path(folder, str(steps)), steps, arguments.nodes).finish().path
            for steps in (1000, 1_000_000)
        )
        commands = {
            "import torch": [sys.executable, "-c", "import torch"],
            "--help": [*ours, "--help"],
            "status, a thousand steps": [*ours, "status", short],
            "status, a million steps": [*ours, "status", long],
            "the same, with its digest deleted": [*ours, "status", long],
        }
        times = {name: [] for name in commands}
        for _ in range(arguments.rounds + 1):  # in turns, so that all meet the same load
            for name, command in commands.items():
                if "deleted" in name:
                    (long / CACHE_FILE).unlink()
                times[name].append(seconds(command))
    medians = {name: statistics.median(taken[1:]) for name, taken in times.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.3f} s, {median / medians['import torch']:.3f} of import torch")
    ratio = medians["status, a million steps"] / medians["status, a thousand steps"]
    print(f"status after a million steps takes {ratio:.2f} of its time after a thousand")


if __name__ == "__main__":
    main()
