"""Where two of the features for long campaigns meet, on synthetic checkpoints."""

import subprocess
import sys

import pytest

from monarch_slurm import InputError, events, load_recipe
from monarch_slurm.checkpoint import catalog
from monarch_slurm.cli import main
from monarch_slurm.launch import rehearsal
from monarch_slurm.launch.preflight import rundir_of
from monarch_slurm.launch.sequel import check_sequel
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
from monarch_slurm.launch.sequel import History, RunDir, take_start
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
    assert check("branch", "run.start_from=other").branch
    catalog.checkpoint_of(launch.rundir, 10).mark(kept=True)
    with pytest.raises(InputError, match="would replace the milestone"):
        check("branch", "run.start_from=other")


def test_a_rehearsal_keeps_out_of_the_real_run_directory(tmp_path):
    overrides = [f"run.dir={tmp_path}/real", "data.files=a.txt", "env.OUT=${run.dir}/out"]
    given = []
    rehearsal.rehearse(load_recipe(SMALL, overrides), given.append)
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
    launch = check_sequel(load_recipe(SMALL, [*own, *waits]), 1)
    launch.claim()
    journal.append(commit(parent, 10))
    task.write_text(TASK.replace("as submitted", "as edited"))
    command = [sys.executable, "-c", TAKE_START]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout == "as submitted\n", done.stderr
    assert catalog.checkpoint_of(launch.rundir, None).step == 10
