"""What is reported of a user's script, whose steps are seen only through a `Loop`."""

import pytest

from monarch_slurm.report.status_view import status_rows
from monarch_slurm.run.status import read_status
from monarch_slurm.rundir import events
from tests.support.run_directories import Campaign


@pytest.fixture
def restarted(tmp_path):
    """A script that ran for 100 s, died, and was started again 10 s later."""
    run = Campaign(tmp_path / "run", steps=0)
    run.start_workers = lambda *_, **__: None
    run.start_job(job_id=None)
    del run.start_workers
    run.start_workers("disk", guest="script")
    run.tell(events.Failed, 100, cause="worker_died", step=30, detail="It died.")
    run.tell(events.Restarted, rung="restart")
    run.start_workers("disk", guest="script")
    return run


def test_nothing_is_claimed_of_a_script_without_a_loop(restarted):
    status = read_status(restarted.rundir)
    assert status_rows(status)["last failure"] == "It died."
    restarted.tell(events.Completed, 50)
    status = read_status(restarted.finish())
    [recovery], spent = status.recoveries, status.seconds
    assert (recovery.seconds, recovery.steps_lost, status.goodput, status.error) == (None,) * 4
    assert (spent.user_code, spent.training, spent.saving) == (150, 0, 0)
    assert "lost" not in status_rows(status)["recoveries"]


def test_a_loops_recovery_lasts_until_its_first_new_step(restarted):
    restarted.tell(events.LoopStarted, 40, step=25, steps=100, checkpoint=None)
    assert read_status(restarted.rundir).error == "It died."
    restarted.tell(events.TrainingResumed, 2)
    status = read_status(restarted.rundir)
    assert [(r.seconds, r.steps_lost) for r in status.recoveries] == [(52, 5)]
    assert "5 or more step(s) lost" in status_rows(status)["recoveries"]
    assert status.error is None


def test_the_time_after_a_loop_is_not_counted_as_saving(restarted):
    restarted.tell(events.LoopStarted, 40, step=0, steps=100, checkpoint=None)
    restarted.train(100, save_every=100, stall=3)
    restarted.tell(events.Completed, 1)
    spent = read_status(restarted.finish()).seconds
    assert (spent.training, spent.saving, spent.user_code) == (100, 3, 100 + 1)
