"""`run.after`, on journals that the tests write."""

import subprocess
import sys

import pytest

from monarch_slurm import InputError, MonarchSlurmError, Recipe, load_recipe
from monarch_slurm.checkpoint import catalog
from monarch_slurm.launch import run_after
from monarch_slurm.launch.record import LaunchRecord, launch_folder
from monarch_slurm.launch.run_after import check_queued_launch
from monarch_slurm.launch.sweep import plan_sweep
from monarch_slurm.recipe import RunSection
from monarch_slurm.run import liveness, waiting
from monarch_slurm.rundir import events, journal
from monarch_slurm.rundir.journal import Journal
from tests.support.launches import commit, end, launched, start, stopped
from tests.support.runs import SMALL

pytestmark = pytest.mark.usefixtures("elsewhere")


TASK = """
from monarch_slurm import Task
class Own(Task):
    def model(self):
        print("as submitted")
        raise RuntimeError("so that no shapes are read from a synthetic checkpoint")
    def dataset(self): ...
    def loss(self, model, batch): ...
"""


TAKE_START = """
from monarch_slurm.launch.run_after import RunDir, RunState, install_awaited_checkpoint
install_awaited_checkpoint(RunDir("sequel"), RunState.read(RunDir("sequel")))
"""


def waiter(path, *others):
    return Recipe(run=RunSection(dir=str(path), after=[*map(str, others)], start_from=str(path)))


def test_waits_that_could_never_end_are_refused(tmp_path):
    first = launched(tmp_path / "first", events.Finished(state="stopped"))
    second, third = launched(tmp_path / "second"), launched(tmp_path / "third")
    waiting.register_waiter(second, 1, [first])
    waiting.register_waiter(third, 1, [second])
    (tmp_path / "alias").symlink_to(first.path)
    failed = launched(tmp_path / "failed", events.Finished(state="failed"))
    for other, complaint in (
        (third, "first waits for .*third waits for .*second waits for .*first"),
        (tmp_path / "alias", "cannot wait for itself"),
        (tmp_path / "typo", "not a run directory"),
        (failed, "has failed"),
    ):
        with pytest.raises(InputError, match=complaint):
            run_after.unfinished_others(waiter(first, other))


def test_a_run_that_has_started_does_not_wait_again_until_it_has_completed(tmp_path):
    extended, new = launched(tmp_path / "extended"), launched(tmp_path / "new")
    rundir = launched(tmp_path / "run")
    (folder := launch_folder(rundir, 1)).mkdir(parents=True)
    LaunchRecord(recipe=waiter(rundir, extended), directory="/").write(folder)

    def awaited():
        return [other.path for other in run_after.unfinished_others(waiter(rundir, extended, new))]

    assert awaited() == [extended.path, new.path]
    started = events.JobStarted(
        nodes=1, job_id=None, cluster=None, restart_count=0, batch=False, **liveness.this_process()
    )
    Journal.claim(rundir, journal.read(rundir), started)
    assert awaited() == [new.path]
    end(rundir, "completed")
    assert awaited() == [extended.path, new.path]


@pytest.mark.parametrize("state", ["completed", "cancelled"])
def test_a_local_run_waits_in_the_foreground(tmp_path, monkeypatch, capsys, state):
    other = launched(tmp_path / "other")
    monkeypatch.setattr(run_after.time, "sleep", lambda pause: pause and end(other, state))
    if state == "completed":
        run_after.wait_for_others(waiter(tmp_path / "run", other))
    else:
        with pytest.raises(MonarchSlurmError, match="was cancelled"):
            run_after.wait_for_others(waiter(tmp_path / "run", other))
    assert capsys.readouterr().out == f"Waiting for {other}, which is pending.\n"


@pytest.mark.slow
def test_a_job_tries_the_awaited_checkpoint_on_its_frozen_task(tmp_path):
    (task := tmp_path / "frozen_task.py").write_text(TASK)
    own = [f"run.task={task}:Own", "data.files=[]"]
    parent, journal = start("parent", None, *own)
    waits = ["run.dir=sequel", "run.after=parent", "run.start_from=parent"]
    launch = check_queued_launch(load_recipe(SMALL, [*own, *waits]), 1)
    launch.claim()
    journal.append(commit(parent, 10))
    task.write_text(TASK.replace("as submitted", "as edited"))
    command = [sys.executable, "-c", TAKE_START]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "as submitted\n", done.stderr
    assert catalog.checkpoint_of(launch.rundir, None).step == 10


def test_a_run_that_will_not_fit_the_awaited_one_is_warned_at_once(capsys):
    start("parent")
    waits = ["run.dir=sequel", "run.after=parent", "run.start_from=parent", "data.files=a.txt"]
    check_queued_launch(load_recipe(SMALL, waits), 1)
    assert "will fail" not in capsys.readouterr().err
    check_queued_launch(load_recipe(SMALL, [*waits, "model.layers=7", "train.steps=5"]), 1)
    warning = capsys.readouterr().err
    assert "and 7 here" in warning and "train.steps is 5" in warning and "will fail" in warning
    check_queued_launch(load_recipe(SMALL, [*waits, "optimizer.name=muon"]), 1)
    assert "optimizer.name is adamw there and muon here" in capsys.readouterr().err


def test_a_sweep_is_held_if_any_member_has_to_wait():
    parent, journal = start("parent")
    journal.append(events.Finished(state="stopped"))
    stopped("sweep/seed-2", "run.after=parent", "run.seed=2")
    overrides = ["run.dir=sweep", "run.after=parent", "data.files=a.txt"]
    planned = plan_sweep(SMALL, {"run.seed": [1, 2]}, overrides, None)
    assert [other.path for other in planned.others] == [parent.path]
