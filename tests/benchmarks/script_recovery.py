"""A script's recovery from kill -9 of one worker, beside `torchrun --max-restarts`.

python -m tests.benchmarks.script_recovery [--kills 5] [--workers 4] [--only CASE ...]

The script itself logs the end of each step, so both launchers are timed alike: from the kill to the
end of the next step. A kill comes once there is a checkpoint, and our standbys have done their
imports. The work lost is the time from the end of the last step that was kept to the kill.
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
from typing import NamedTuple

from tests.support.runs import Experiment, isolate, wait_until
from tests.support.standbys import wait_for_standbys

SCRIPTS = Path(__file__).with_name("scripts")
moments = random.Random(0)


class Case(NamedTuple):
    title: str
    script: str
    target: float
    save_every: int = 50
    args: tuple[str, ...] = ()
    has_loop: bool = False


CASES = {
    "fsdp": Case("unchanged FSDP2, 0.9M parameters", "fsdp.py", 0.25),
    "trainer": Case("unchanged Trainer, 0.9M parameters", "trainer.py", 0.25),
    "loop": Case("Loop, 0.9M parameters", "fsdp.py", 0.25, has_loop=True),
    "large": Case("Loop, 101M parameters", "fsdp.py", 0.5, 3, ("--dim=1024", "--layers=8"), True),
}


class Step(NamedTuple):
    pid: int
    number: int
    ended: float


def logged_steps(folder):
    lines = (folder / "steps").read_text().split("\n")[:-1] if (folder / "steps").exists() else []
    return [Step(int(pid), int(step), float(end)) for pid, step, end in map(str.split, lines)]


def kill_and_time(folder):
    """Returns the seconds to the end of the next step, and the seconds of work that were lost."""
    pid = logged_steps(folder)[-1].pid
    os.kill(pid, signal.SIGKILL)
    killed_at = time.time()
    wait_until(lambda: logged_steps(folder)[-1].pid != pid, 600, pause=0.5)
    steps = logged_steps(folder)
    first = next(step for step in steps if step.pid == steps[-1].pid)
    own = [step for step in steps if step.pid == pid]
    kept = next((step for step in own if step.number == first.number - 1), own[0])
    return first.ended - killed_at, killed_at - kept.ended


def measure(experiment, case, kills, wait_until_ready):
    folder, results = experiment.folder, []
    saves = 2 if case.script == "trainer.py" else 1
    wait_until(lambda: len(logged_steps(folder)) > saves * case.save_every + 1, 900, pause=0.5)
    for _ in range(kills):
        wait_until_ready()
        time.sleep(moments.uniform(4, 10))
        results.append(kill_and_time(folder))
    return [*zip(*results, strict=True)]


@contextlib.contextmanager
def script_folder(case):
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Experiment(Path(folder))) as e:
        e.env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        yield e, [f"--output={folder}", f"--save-every={case.save_every}", *case.args]


def ours(case, kills, workers):
    with script_folder(case) as (experiment, args):
        args += ["--loop"] * case.has_loop
        experiment.recipe = experiment.folder / "recipe.yaml"
        experiment.recipe.write_text(
            f"run: {{script: '{SCRIPTS / case.script}', args: '{' '.join(args)}'}}\n"
            f"cluster: {{procs_per_node: {workers}, device: cpu}}\n"
            "recovery: {max_restarts: 100}\n"
        )
        launcher = experiment.start()
        results = measure(experiment, case, kills, lambda: wait_for_standbys(experiment, workers))
        recoveries = experiment.status()["recoveries"]
        experiment.cli("cancel", experiment.dir)
        launcher.wait()
    return *results, sum(bool(recovery["is_warm"]) for recovery in recoveries)


def torchrun(case, kills, workers):
    with script_folder(case) as (experiment, args), experiment.output.open("w") as log:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
        command += ["--max-restarts=100", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        command += ["--local-addr=127.0.0.1", SCRIPTS / case.script, *args]
        # With the shared store, restarted workers can read their predecessors' addresses.
        environment = experiment.env | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        launcher = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        results = measure(experiment, case, kills, lambda: None)
        experiment.close()
        launcher.wait()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--only", nargs="+", choices=CASES, default=[*CASES])
    arguments = parser.parse_args()
    isolate()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    peers = {}  # `Loop` saves nothing under torchrun, so there the script keeps its own checkpoints
    for case in map(CASES.get, arguments.only):
        seconds, lost, warm = ours(case, arguments.kills, arguments.workers)
        each = ", ".join(f"{taken:.2f}" for taken in seconds)
        print(f"{case.title}: {each} s, with {warm} of {len(seconds)} restarts warm.", flush=True)
        if (key := (case.script, case.args)) not in peers:
            peers[key] = torchrun(case, arguments.kills, arguments.workers)
        our_time, their_time, their_loss = map(statistics.median, (seconds, *peers[key]))
        print(
            f"  The median is {our_time:.2f} s, and torchrun's {their_time:.2f} s. "
            f"The ratio is {our_time / their_time:.3f} (target {case.target}).\n"
            f"  Work lost: {statistics.median(lost):.2f} s, at most {max(lost):.2f} s; "
            f"under torchrun {their_loss:.2f} s, with a checkpoint every {case.save_every} steps.",
            flush=True,
        )


if __name__ == "__main__":
    main()
