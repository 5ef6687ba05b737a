"""The split of each recovery into its phases, in `status --json` and in the report."""

import json
import re

import pytest

from monarch_slurm.rundir import events

PHASES = ["noticing", "queued", "starting", "connecting", "restoring", "first_step"]


def begin(campaign, after, **fields):
    """Start a generation, with no first step yet."""
    where = {"hosts": ["n0"], "pids": [[1]], "device": "cpu", "replicate": 1, "shard": 1}
    campaign.tell(
        events.GenerationStarted, after, generation=2, step=0, checkpoint=None, **where, **fields
    )


def hang(campaign, answer=events.Restarted):
    campaign.tell(events.Failed, 100, cause="hang", step=5, detail="", unnoticed=30)
    campaign.tell(answer, 1)


@pytest.fixture
def phases(campaign, say):
    def of_recovery(index=-1):
        recovery = json.loads(say("status", campaign.rundir, "--json"))["recoveries"][index]
        assert [*recovery["phases"]] == PHASES
        return [*recovery["phases"].values()], recovery["seconds"]

    return of_recovery


def test_the_trainers_phases_add_up_to_the_recovery(campaign, phases, say):
    hang(campaign)
    begin(campaign, 20, connect_seconds=4, restore_seconds=7)
    assert phases() == ([30, 0, None, None, None, None], None)
    campaign.tell(events.TrainingResumed, 3)
    assert phases() == ([30, 0, 10, 4, 7, 3], 54)
    say("report", campaign.rundir)
    page = (campaign.rundir.path / "report.html").read_text()
    assert re.search(".*".join(f">{name.replace('_', ' ')}<" for name in PHASES), page)
    cells = re.findall(r'"number note">(.*)</td>', page)
    assert cells == ["30 s", "0.0 s", "10 s", "4.0 s", "7.0 s", "3.0 s"]


def test_the_wait_in_the_queue_is_not_counted_as_starting(campaign, phases):
    hang(campaign, events.Requeued)
    assert phases() == ([30, None, None, None, None, None], None)
    campaign.start_workers = lambda *_, **__: None
    campaign.start_job(after=3600, job_id=None)
    begin(campaign, 20, connect_seconds=4, restore_seconds=7)
    campaign.tell(events.TrainingResumed, 3)
    assert phases() == ([30, 3600, 10, 4, 7, 3], 3654)


def test_a_journal_of_an_earlier_release_gives_what_it_knows(campaign, phases):
    hang(campaign)
    begin(campaign, 20)
    campaign.tell(events.TrainingResumed, 3)
    added = r', "(connect|restore)_seconds": null'
    campaign.file.write_text(re.sub(added, "", campaign.file.read_text()))
    assert phases() == ([30, 0, None, None, None, 3], 54)


def test_a_script_is_starting_until_it_enters_its_loop(campaign, phases):
    hang(campaign)
    begin(campaign, 2, guest="script")
    assert phases() == ([30, 0, None, None, None, None], None)
    campaign.tell(events.LoopStarted, 23, step=0, steps=9, checkpoint=None, restore_seconds=7)
    campaign.tell(events.TrainingResumed, 3)
    assert phases() == ([30, 0, 19, None, 7, 3], 59)
    campaign.file.write_text(campaign.file.read_text().replace(', "restore_seconds": 7', ""))
    assert phases() == ([30, 0, None, None, None, None], 59)  # as release 0.2.0 wrote it


def test_a_recovery_that_ends_in_a_save_has_no_first_step(campaign, phases):
    hang(campaign)
    begin(campaign, 20, connect_seconds=4, restore_seconds=7)
    campaign.tell(events.Drained, 5, step=0)
    assert phases() == ([30, 0, 10, 4, 7, None], 56)


def test_a_start_that_fails_counts_as_starting(campaign, phases):
    hang(campaign)
    hang(campaign)
    begin(campaign, 20, connect_seconds=4, restore_seconds=7)
    campaign.tell(events.TrainingResumed, 3)
    assert phases(0) == ([30, 0, 111, 4, 7, 3], 155)
