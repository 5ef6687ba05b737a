"""Launches that start no process: their journals and checkpoints are written by the test."""

import hashlib

from monarch_slurm import load_recipe
from monarch_slurm.checkpoint import catalog
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import FileRecord, Manifest, Position
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.run import finish, hook, liveness
from monarch_slurm.rundir import RunDir, events, journal, write_json
from monarch_slurm.rundir.journal import Journal
from tests.support.runs import SMALL


def check(name, *overrides):
    return check_launch(load_recipe(SMALL, [f"run.dir={name}", "data.files=a.txt", *overrides]), 1)


def commit(rundir, step, generation=1):
    checkpoint, content = Checkpoint.at(rundir, step, generation), b"state %d" % step
    checkpoint.partial.mkdir()
    (checkpoint.partial / "shard").write_bytes(content)
    record = FileRecord("shard", len(content), hashlib.sha256(content).hexdigest())
    Manifest(Position(step=step, samples=8 * step, loss=1 / step), [record]).write(
        checkpoint.partial
    )
    checkpoint.publish()
    return events.CheckpointCommitted(step=step, path=checkpoint.relative_path, seconds=1)


def start(name, guest=None, *overrides):
    launch = check(name, *overrides)
    journal = launch.claim()
    journal.append(events.JobStarted(nodes=1, **liveness.this_process()))
    layout = {"device": "cpu", "replicate": 1, "shard": 1, "hosts": [], "pids": []}
    journal.append(
        events.GenerationStarted(generation=1, step=0, checkpoint=None, guest=guest, **layout)
    )
    return launch.rundir, journal


def stopped(name, *overrides):
    rundir, journal = start(name, None, *overrides)
    journal.append(commit(rundir, 10))
    journal.append(events.Finished(state="stopped"))


def steps(rundir):
    return [checkpoint.step for checkpoint in catalog.list_checkpoints(rundir)]


def launched(path, *later, command=None):
    rundir = RunDir(path)
    rundir.create()
    write_json(rundir.recipe, {"recipe": {"run": {"hook": command}}})
    launch = events.Launched(name=path.name, steps=100, **liveness.this_process())
    Journal.claim(rundir, journal.read(rundir), launch, *later)
    return rundir


def end(rundir, state, error=None):
    Journal.claim(rundir, journal.read(rundir), ending := events.Finished(state=state, error=error))
    finish.announce(rundir, ending)
    return ending


def hook_log(rundir):
    hook.wait_for_hooks()
    return (rundir.logs / "hook.log").read_text()
