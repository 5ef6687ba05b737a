"""Recovery from kill -9 of one of 4 workers, beside torchrun and Monarch; and goodput under kills.

python -m tests.benchmarks.recovery [--python PYTHON_WITH_MONARCH] [--only PART ...]
"""

import argparse
import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from monarch_slurm.rundir import RunDir
from tests.support.runs import ISOLATED, REPOSITORY, TINY, Experiment, wait_until

SETTINGS = ["cluster.procs_per_node=4", "cluster.threads_per_proc=1", "train.steps=1000000"]
SETTINGS += ["data.validation_fraction=0", "checkpoint.every_steps=50"]
LARGE = ["model.dim=1024", "model.layers=8", "model.heads=16", "model.kv_heads=16"]
LARGE += ["train.global_batch=4"]
moments = random.Random(0)


@contextlib.contextmanager
def running(folder, *overrides):
    experiment = Experiment(Path(tempfile.mkdtemp(dir=folder)), *SETTINGS, *overrides, recipe=TINY)
    process = experiment.start()
    try:
        experiment.wait_for("TrainingResumed")
        yield experiment
    finally:
        experiment.cli("cancel", experiment.dir)
        process.wait()


def kill_a_worker(experiment):
    """Returns the seconds to the end of the next generation's first step."""
    resumed = len(experiment.events("TrainingResumed"))
    os.kill(moments.choice(experiment.events("GenerationStarted")[-1]["pids"][0]), signal.SIGKILL)
    killed_at = time.time()
    return wait_until(lambda: experiment.events("TrainingResumed")[resumed:])[0]["time"] - killed_at


def ours(folder, kills, pause, *overrides):
    with running(folder, *overrides) as experiment:
        times = []
        for _ in range(kills):
            time.sleep(moments.uniform(*pause))
            times.append(kill_a_worker(experiment))
    return statistics.median(times), experiment.dir


def peer(folder, kills, command):
    folder = Path(tempfile.mkdtemp(dir=folder))
    environment = os.environ | {
        "PYTHONPATH": str(REPOSITORY),
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "HYPERACTOR_MESH_SUPERVISION_POLL_FREQUENCY": "100ms",
    }

    def first_step_of_another(pid):
        lines = (
            (folder / "steps").read_text().split("\n")[:-1] if (folder / "steps").exists() else []
        )
        pids = [int(line.split()[0]) for line in lines]
        return lines[pids.index(pids[-1])].split() if pids and pids[-1] != pid else None

    with (folder / "output").open("w") as log:
        process = subprocess.Popen(
            [*ISOLATED, *command, folder], env=environment, stdout=log, stderr=log
        )
    try:
        pid, times = int(wait_until(lambda: first_step_of_another(0))[0]), []
        for _ in range(kills):
            time.sleep(moments.uniform(4, 10))
            os.kill(pid, signal.SIGKILL)
            killed_at = time.time()
            successor, stepped_at = wait_until(lambda pid=pid: first_step_of_another(pid), 120)
            pid = int(successor)
            times.append(float(stepped_at) - killed_at)
    finally:
        for started in [
            psutil.Process(process.pid),
            *psutil.Process(process.pid).children(recursive=True),
        ]:
            with contextlib.suppress(psutil.Error):
                started.kill()
    return statistics.median(times)


def goodput(folder, period, kills):
    """Over whole periods, each with its kill in the middle."""
    with running(folder) as experiment:
        first = RunDir(experiment.dir).read_progress()
        for number in range(kills):
            time.sleep(first.time + period * (number + moments.uniform(0.4, 0.6)) - time.time())
            kill_a_worker(experiment)
        time.sleep(first.time + period * kills - time.time())
        step = RunDir(experiment.dir).read_progress().step
        while (last := RunDir(experiment.dir).read_progress()).step == step:
            time.sleep(0.01)
    return (last.training_seconds - first.training_seconds) / (last.time - first.time)


def main():
    parts = ["ours", "peers", "goodput", "large"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if {"ours", "peers"} & {*arguments.only}:
            seconds, directory = ours(folder, arguments.kills, (4, 10))
            print(f"monarch-slurm, 0.9M parameters: {seconds:.2f} s", flush=True)
        if "peers" in arguments.only:
            script = ["-m", "tests.benchmarks.peer_recovery"]
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4"]
            torchrun += ["--max-restarts=100", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            for name, command in (("torchrun", torchrun), ("monarch", [arguments.python])):
                theirs = peer(folder, arguments.kills, [*command, *script, name, directory])
                print(f"{name}: {theirs:.2f} s; ours is {seconds / theirs:.3f} of it", flush=True)
        if "goodput" in arguments.only:
            for period, kills in ((15, 5), (60, 2)):
                print(
                    f"goodput, a kill every {period} s: {goodput(folder, period, kills):.3f}",
                    flush=True,
                )
        if "large" in arguments.only:
            print(f"monarch-slurm, 102M parameters: {ours(folder, 3, (8, 12), *LARGE)[0]:.2f} s")


if __name__ == "__main__":
    main()
