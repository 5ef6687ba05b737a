"""`resume`, up to the point where it would start a process."""

import pytest

from monarch_slurm import load_recipe
from monarch_slurm.cli import main
from monarch_slurm.launch import launcher
from monarch_slurm.launch.record import BatchFile
from monarch_slurm.launch.sbatch_file import with_changes
from monarch_slurm.run import liveness
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, events
from tests.support.launches import check, commit, start, stopped
from tests.support.runs import SMALL

pytestmark = pytest.mark.usefixtures("elsewhere")


def test_resuming_a_run_that_is_at_work_says_to_stop_it(capsys):
    start("run")
    assert main(["resume", "run"]) == 2
    assert "`monarch-slurm stop`, and then resume" in capsys.readouterr().err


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


@pytest.mark.parametrize(
    ("history", "way"),
    [
        ("local", "local"),
        ("salloc", "allocation"),
        ("batch queued batch", "sbatch"),  # with a successor
        ("local launched queued batch", "submit"),
        ("queued batch launched local launched", "local"),
    ],
)
def test_the_journal_tells_how_a_run_was_last_started(history, way):
    launch, me = check("run"), liveness.this_process()
    journal = launch.claim()
    known = {
        "launched": events.Launched(name="run", steps=1, **me),
        "queued": events.JobQueued(job_id="1", cluster=None),
        "local": events.JobStarted(nodes=1, **me),
        "salloc": events.JobStarted(nodes=1, job_id="1", **me),
        "batch": events.JobStarted(nodes=1, job_id="1", batch=True, **me),
    }
    for word in history.split():
        journal.append(known[word])
    assert RunState.read(launch.rundir).start_method == way


def test_changed_slurm_keys_win_over_the_options_of_the_sbatch_file():
    kept = BatchFile("a.sh", ["--time=5", "--qos=low", "--gres=gpu:1", "--no-kill"], [])
    changes = ["slurm.time=9", "slurm.gpus_per_node=2", "cluster.nodes=3", "slurm.extra.mem=1G"]
    changed = with_changes(kept, load_recipe(SMALL), load_recipe(SMALL, changes), RunDir("/moved"))
    assert set(changed.options) == {
        *("--time=9", "--qos=low", "--no-kill", "--gpus-per-node=2", "--nodes=3", "--mem=1G"),
        *("--output=/moved/logs/job-%j.log", "--open-mode=append"),
    }
