"""What a status says of a run's job, and that only `reconcile` acts on it."""

import time
from dataclasses import replace

import pytest

from monarch_slurm.errors import SlurmError
from monarch_slurm.report.status_view import status_table
from monarch_slurm.run import waiting
from monarch_slurm.run.reconcile import CachedSlurmQuery, reconcile
from monarch_slurm.run.state import CACHE_FILE, RunState
from monarch_slurm.run.status import QueueWait, read_status
from monarch_slurm.rundir import Progress, events, write_json
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.commands import JobInfo
from tests.support.launches import hook_log, launched
from tests.support.run_directories import Campaign, long_campaign

RUNNING = JobInfo("RUNNING", "None", 0, True, False, None, None, False, False)


@pytest.mark.parametrize(
    ("answer", "clock_ahead", "state"),
    [
        (RUNNING, -5, "running"),
        (None, -5, "failed"),
        (None, 3600, "failed"),
        (replace(RUNNING, state="COMPLETING"), -5, "silent"),
        (replace(RUNNING, restarts=1), -5, "silent"),
        (replace(RUNNING, state="PENDING", reason="Priority", start_time=5), -5, "requeued"),
    ],
)
def test_a_run_is_running_only_while_its_job_is(tmp_path, answer, clock_ahead, state):
    (campaign := Campaign(tmp_path)).start_job()
    campaign.rundir.write_progress(Progress(time=time.time() + clock_ahead))
    status = read_status(campaign.rundir, ask_slurm=lambda _: answer)
    assert status.state == state
    assert status.waiting == (QueueWait("Priority", 5) if state == "requeued" else None)


def test_a_run_in_an_allocation_that_has_ended_is_silent(campaign):
    campaign.now = time.time() - 10
    campaign.tell(events.JobStarted, nodes=1, job_id="7", host="far", pid=1, process_started=1)
    campaign.start_workers("disk", after=1)
    assert read_status(campaign.rundir, ask_slurm=lambda _: RUNNING).state == "running"
    assert read_status(campaign.rundir, ask_slurm=lambda _: None).state == "silent"


def test_a_run_that_waits_names_the_other(campaign, tmp_path):
    (waiter := Campaign(tmp_path / "waiter")).tell(events.JobQueued, job_id="8", cluster=None)
    waiting.register_waiter(waiter.rundir, 1, [campaign.rundir])
    held = replace(RUNNING, state="PENDING", reason="JobHeldUser")
    table = status_table(read_status(waiter.rundir, ask_slurm=lambda _: held))
    assert f"{campaign.rundir} (running)" in table and "JobHeldUser; no start estimate" in table


def test_a_watch_asks_slurm_less_and_less_but_at_once_after_a_change(campaign):
    asked, history = [], RunState.read(campaign.rundir)

    def ask(_):
        asked.append(now)
        raise SlurmError("slurmctld is down")

    sparing = CachedSlurmQuery(ask, lambda: now)
    for now in range(100):
        with pytest.raises(SlurmError):
            sparing(history if now < 99 else replace(history, job_epoch=None))
    assert asked == [0, 5, 15, 35, 65, 95, 99]


def files_under(folder):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes())
        for path in folder.rglob("*")
        if path.is_file()
    }


def test_reading_a_status_changes_nothing_and_reconciling_does(tmp_path, monkeypatch):
    lost = long_campaign(tmp_path / "lost", 20_000, nodes=4).rundir
    write_json(lost.recipe, {"recipe": {"run": {"hook": "echo heard"}}})
    held = launched(tmp_path / "held", events.JobQueued(job_id="8", cluster=None))
    waiting.register_waiter(held, 1, [lost])
    cancelled = []
    monkeypatch.setattr(commands, "cancel", cancelled.append)

    def ask(run_state):
        return replace(RUNNING, state="PENDING") if run_state.job_id == "8" else None

    monkeypatch.setattr(waiting, "ask_slurm", ask)
    before = files_under(tmp_path)
    assert read_status(lost, ask_slurm=ask).state == "failed"
    assert read_status(held, ask_slurm=ask).state == "pending"
    assert (files_under(tmp_path), cancelled) == (before, [])

    assert reconcile(lost, ask_slurm=ask).state == "failed"
    assert [RunState.read(rundir).state for rundir in (lost, held)] == ["failed", "failed"]
    assert "heard" in hook_log(lost) and cancelled == ["8"]
    assert (lost.path / CACHE_FILE).exists()
