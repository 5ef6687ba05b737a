"""Where two of the features for long campaigns meet, on synthetic checkpoints."""

import subprocess
import sys

import pytest

from monarch_slurm import InputError, load_recipe
from monarch_slurm.checkpoint import catalog
from monarch_slurm.cli import main
from monarch_slurm.launch import launcher, rehearse
from monarch_slurm.launch.preflight import rundir_of
from monarch_slurm.launch.run_after import check_queued_launch
from monarch_slurm.launch.sweep import plan_sweep
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import events
from tests.support.runs import SMALL
from tests.unit.test_going_back import check, commit, start
from tests.unit.test_many_runs import end, hook_log, launched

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
from monarch_slurm.launch.run_after import History, RunDir, take_start
take_start(RunDir("sequel"), History.read(RunDir("sequel")))
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("some text " * 100)


def stopped(name, *overrides):
    rundir, journal = start(name, None, *overrides)
    journal.append(commit(rundir, 10))
    journal.append(events.Finished(state="stopped"))


def test_a_launch_names_the_future_phase_that_it_drops(capsys):
    stopped("run", "phases.11.skip_samples=64")
    check("run", "phases.11.skip_samples=32")
    assert "dropped" not in capsys.readouterr().err
    check("run")
    assert "phase of step 11 (skip 64 samples) is dropped" in capsys.readouterr().err


def test_another_start_does_not_replace_a_milestone():
    stopped("one")
    stopped("other")
    launch = check("branch", "run.start_from=one")
    launch.claim().append(events.Finished(state="stopped"))
    assert check("branch", "run.start_from=other").start_from
    catalog.checkpoint_of(launch.rundir, 10).mark(kept=True)
    with pytest.raises(InputError, match="would replace the milestone"):
        check("branch", "run.start_from=other")


def test_a_rehearsal_keeps_out_of_the_real_run_directory(tmp_path):
    overrides = [f"run.dir={tmp_path}/real", "data.files=a.txt", "env.OUT=${run.dir}/out"]
    given = []
    rehearse.rehearse(load_recipe(SMALL, overrides), given.append)
    assert given[0].env["OUT"] == f"{rundir_of(given[0])}/out"


def test_resuming_a_run_that_is_at_work_says_to_stop_it(capsys):
    start("run")
    assert main(["resume", "run"]) == 2
    assert "`monarch-slurm stop`, and then resume" in capsys.readouterr().err


def test_the_hook_hears_the_end_of_a_long_error(tmp_path):
    rundir = launched(tmp_path / "run", command='echo "$MONARCH_SLURM_ERROR"')
    end(rundir, "failed", "Rank 0 raised.\n" + "  frame\n" * 1000 + "KeyError: 7")
    assert "Rank 0 raised." in (heard := hook_log(rundir))
    assert "KeyError: 7" in heard
    assert len(heard) < 4500


def test_a_site_file_may_have_every_line_commented_out(tmp_path, monkeypatch):
    without = load_recipe(SMALL)
    (site := tmp_path / "site.yaml").write_text("# slurm: {account: old}\n")
    monkeypatch.setenv("MONARCH_SLURM_SITE", str(site))
    assert load_recipe(SMALL) == without


def test_a_single_run_does_not_take_the_folder_of_a_sweep(tmp_path):
    stopped("sweep/lr-1")
    (tmp_path / "sweep/slurm").mkdir()
    with pytest.raises(InputError, match="holds a sweep"):
        check("sweep")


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


@pytest.mark.parametrize(
    ("override", "note"),
    [
        ("run.name=same", "optimizer.lr was 0.0005 and is now 0.003"),
        ("run.name=same", "checkpoint.keep_every was 10 and is now null"),
        ("run.start_from=other", "run.start_from is ignored"),
        ("phases.999.skip_samples=1", "the phase of step 999 lies beyond train.steps"),
        ('run.hook=echo "hi', "run.hook is not valid shell"),
    ],
)
def test_a_launch_says_what_was_probably_not_meant(override, note, capsys):
    stopped("run", "optimizer.lr=5e-4", "checkpoint.keep_every=10")
    assert note not in capsys.readouterr().err
    check("run", "optimizer.lr=3e-3", override)
    assert note in capsys.readouterr().err


def test_a_new_run_is_told_of_a_skip_that_lies_before_its_start(capsys):
    stopped("one")
    check("branch", "run.start_from=one", "phases.11.skip_samples=8")
    assert "never be skipped" not in capsys.readouterr().err
    check("branch", "run.start_from=one", "phases.10.skip_samples=8")
    assert "never be skipped" in capsys.readouterr().err


def test_a_run_that_will_not_fit_the_awaited_one_is_warned_at_once(capsys):
    start("parent")
    waits = ["run.dir=sequel", "run.after=parent", "run.start_from=parent", "data.files=a.txt"]
    check_queued_launch(load_recipe(SMALL, waits), 1)
    assert "will fail" not in capsys.readouterr().err
    check_queued_launch(load_recipe(SMALL, [*waits, "model.layers=7", "train.steps=5"]), 1)
    warning = capsys.readouterr().err
    assert "and 7 here" in warning and "train.steps is 5" in warning and "will fail" in warning


def test_resume_leaves_a_completed_run_alone(capsys):
    rundir, journal = start("run", None, "train.steps=10")
    journal.append(commit(rundir, 10))
    journal.append(events.Finished(state="completed"))
    assert main(["resume", "run"]) == 0
    assert "Nothing to do" in capsys.readouterr().out
    assert RunState.read(rundir).record.epoch == journal.epoch


def test_a_container_named_to_resume_is_looked_for_where_the_user_is(tmp_path, monkeypatch):
    stopped("run")
    (image := tmp_path / "images/new.sif").parent.mkdir()
    image.touch()
    monkeypatch.chdir(image.parent)
    started = []
    monkeypatch.setattr(launcher, "run", lambda recipe, *_: started.append(recipe) or "stopped")
    assert main(["resume", "../run", "slurm.container=new.sif"]) == 0
    assert started[0].slurm.container == str(image)


def test_a_run_that_is_named_like_a_checkpoint_verifies():
    stopped("step-1")
    assert main(["checkpoint", "verify", "step-1"]) == 0


def test_a_sweep_is_held_if_any_member_has_to_wait():
    parent, journal = start("parent")
    journal.append(events.Finished(state="stopped"))
    stopped("sweep/seed-2", "run.after=parent", "run.seed=2")
    overrides = ["run.dir=sweep", "run.after=parent", "data.files=a.txt"]
    planned = plan_sweep(SMALL, {"run.seed": [1, 2]}, overrides, None)
    assert [other.path for other in planned.others] == [parent.path]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["status", "nowhere"], "it does not exist"),
        (["submit", SMALL, "--dry-run", "run.after=sweep"], "is a folder of runs"),
        (["submit", SMALL, "--dry-run", "optimizer.lr=1,2"], "`monarch-slurm sweep`"),
        (["submit", SMALL, "--dry-run", "slurm.extra.parsable=true"], "the job's id"),
    ],
)
def test_a_usual_slip_is_named(words, complaint, capsys):
    stopped("sweep/lr-1")
    assert main([*map(str, words)]) == 2
    assert complaint in capsys.readouterr().err
