"""DiLoCo against synchronous training on `recipes/shakespeare_cpu.yaml`, at equal tokens.

python -m tests.benchmarks.diloco TEXT [--only NAME ...] [key=value ...]

Run it as root: in a network namespace of its own, all bytes on loopback are the run's.
"""

import argparse
import os
import signal
import tempfile
from pathlib import Path

import psutil

from monarch_slurm.rundir import RunDir
from tests.support.runs import REPOSITORY, Experiment, isolate, wait_until

RUNS = {
    "synchronous": ("ddp", ()),
    "diloco": ("diloco", ()),
    "faults": ("diloco", range(310, 2000, 300)),
}


def train(folder, strategy, kills, overrides):
    run = Experiment(folder, *overrides, recipe=REPOSITORY / "recipes/shakespeare_cpu.yaml")
    before = psutil.net_io_counters().bytes_sent
    process = run.start(f"parallel.strategy={strategy}", "train.sample_tokens=0")
    for turn, step in enumerate(kills):
        wait_until(lambda step=step: RunDir(run.dir).read_progress().step >= step)
        os.kill(run.events("GenerationStarted")[-1]["pids"][turn % 2][0], signal.SIGKILL)
    assert process.wait() == 0, run.output.read_text()
    status = run.status()
    assert [item["action"] for item in status["recoveries"]] == ["replica"] * len(kills)
    return status["validation_loss"], psutil.net_io_counters().bytes_sent - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=RUNS)
    arguments = parser.parse_args()
    isolate()
    overrides, first = [f"data.files={arguments.text.absolute()}", *arguments.overrides], None
    for name in arguments.only:
        with tempfile.TemporaryDirectory() as folder:
            loss, sent = train(Path(folder), *RUNS[name], overrides)
        first = first or (loss, sent)
        traffic = f"{sent / 1e6:,.0f} MB ({sent / first[1]:.3f})"
        print(
            f"{name:<12} loss {loss:.4f} ({loss / first[0]:.3f}), {traffic}",
            flush=True,
        )


if __name__ == "__main__":
    main()
