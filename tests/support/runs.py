"""Drives runs as a user does, and reads what they leave with other people's tools."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).resolve().parents[2]
TINY = REPOSITORY / "recipes/tiny.yaml"
SMALL = REPOSITORY / "tests/support/small.yaml"
SHAKESPEARE = REPOSITORY.parent / "shared/data/tinyshakespeare.txt"
ISOLATED = ["unshare", "--net", "--uts", "sh", "-c"]
ISOLATED += ['ip link set lo up && hostname localhost && exec "$@"', "sh"]
FINAL = ("completed", "stopped", "failed", "cancelled")


def isolate():
    """Start this program again in a network namespace of its own."""
    if not os.environ.get("IS_ISOLATED"):
        os.environ["IS_ISOLATED"] = "1"
        os.execvp(ISOLATED[0], [*ISOLATED, *sys.orig_argv])


def wait_until(condition, timeout=240, pause=0.1):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(pause)
    return result


def cli(*arguments, **options):
    command = [sys.executable, "-m", "monarch_slurm", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def workers_import_from(folder):
    """The override that puts a folder first in the workers' PYTHONPATH, and keeps the rest."""
    return "env.PYTHONPATH=" + ":".join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


class Experiment:
    """One run directory, the faults planted in its workers, and the processes that serve it."""

    def __init__(self, folder, *overrides, recipe=SMALL, host=()):
        self.folder = folder
        self.dir = folder / "run"
        self.recipe = recipe
        self.overrides = [f"run.dir={self.dir}", *overrides]
        self.output = folder / "output.txt"
        self.host = list(host)
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.env = {**os.environ, "EXPERIMENT": str(folder), "PATH": path}
        folder.mkdir(exist_ok=True)

    def plant(self, **plan):
        (self.folder / "plan.json").write_text(json.dumps(plan))
        faults = REPOSITORY / "tests/support/faults"
        self.overrides += [workers_import_from(faults), f"env.FAULTS={self.folder}"]
        self.overrides += ["recovery.hang_timeout=300"]  # a test may hold a step for long

    def call(self, *command):
        command = [*self.host, *map(str, command)]
        return subprocess.run(
            command, capture_output=True, text=True, timeout=900, env=self.env, cwd=self.folder
        )

    def cli(self, *arguments):
        return self.call(sys.executable, "-m", "monarch_slurm", *arguments)

    def run(self, *overrides):
        return self.cli("run", self.recipe, *self.overrides, *overrides)

    def start(self, *overrides):
        command = [sys.executable, "-m", "monarch_slurm", "run", self.recipe]
        with self.output.open("a") as output:
            return subprocess.Popen(
                [*command, *self.overrides, *overrides],
                stdout=output,
                stderr=output,
                env=self.env,
                cwd=self.folder,
            )

    def status(self):
        result = self.cli("status", self.dir, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def events(self, kind):
        lines = [
            line
            for path in sorted(self.dir.glob("journal/*.jsonl"))
            for line in path.read_text().split("\n")[:-1]
        ]
        return [event for event in map(json.loads, lines) if event.get("event") == kind]

    def wait_for(self, kind, **fields):
        def happened():
            found = [event for event in self.events(kind) if fields.items() <= event.items()]
            finishes = self.events("Finished")
            assert found or len(finishes) < max(len(self.events("Launched")), 1), finishes
            return found

        return wait_until(happened)[-1]

    def wait_until_held(self, saved_step=None):
        if saved_step:
            self.wait_for("CheckpointCommitted", step=saved_step)
        wait_until((self.folder / "holding").exists)
        return self.status()

    def paused_at(self, step):
        wait_until(lambda: (self.folder / f"paused-{step}").exists() or self.events("Finished"))
        assert not self.events("Finished"), self.events("Finished")
        return self.status()

    def go_on(self, step):
        (self.folder / f"go-{step}").touch()

    def release(self):
        (self.folder / "released").touch()

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("EXPERIMENT") == str(self.folder):
                    found.append(process)
        return found

    def assert_nothing_left(self):
        wait_until(lambda: not self.processes(), timeout=40)

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def checkpoint(self, index=-1):
        return Path(self.status()["checkpoints"][index]["path"])

    def saved_state(self, index=-1):
        """A checkpoint, by default the newest, as a nested dict, read by torch alone."""
        import torch
        from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

        dcp_to_torch_save(self.checkpoint(index), whole := self.folder / f"state-{os.getpid()}.pt")
        return torch.load(whole)

    def points(self, tag):
        """By TensorBoard's strict loader."""
        from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

        events = EventAccumulator(
            str(self.dir / "tensorboard"), tensor_size_guidance={"scalars": 0}
        )
        return events.Reload().Tensors(tag)

    def curve(self, tag="train/loss"):
        return [(point.step, point.tensor_proto.float_val[0]) for point in self.points(tag)]

    def texts(self, tag):
        return [point.tensor_proto.string_val[0].decode() for point in self.points(tag)]

    def losses(self):
        return [value for _, value in self.curve()]

    def assert_same_result_as(self, undisturbed):
        import torch

        status = self.status()
        assert status["state"] == "completed", status
        assert status["stragglers"] == []
        torch.testing.assert_close(self.saved_state(), undisturbed.saved_state(), rtol=0, atol=0)
        assert [step for step, _ in self.curve()] == list(range(1, status["steps"] + 1))
        assert self.curve() == undisturbed.curve()
        assert self.curve("validation/loss") == undisturbed.curve("validation/loss")
        self.assert_nothing_left()


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
