import json
import shutil
import time
from dataclasses import replace

import pytest

from monarch_slurm.errors import NewerFormatError, SlurmError
from monarch_slurm.report.status_view import frame, status_table
from monarch_slurm.run import waiting
from monarch_slurm.run.reconcile import CachedSlurmQuery
from monarch_slurm.run.state import CACHE_FILE, Recovery, RunState
from monarch_slurm.run.status import QueueWait, read_status
from monarch_slurm.rundir import Progress, events, journal
from monarch_slurm.slurm.commands import JobInfo
from tests.support.campaigns import Campaign, long_campaign

RUNNING = JobInfo("RUNNING", "None", 0, True, False, None, None, False, False)


def cache(rundir):
    (run_state := RunState.read_cached(rundir)).save_cache(rundir)
    return run_state


def assert_digest_is_true(rundir):
    whole = RunState.read(rundir)
    assert cache(rundir) == replace(whole, record=replace(whole.record, entries=[]))
    (afresh := RunState()).update(rundir)
    assert cache(rundir).ledger == afresh.ledger


@pytest.fixture
def digested(tmp_path):
    made = long_campaign(tmp_path / "run", 20_000, nodes=4)
    cache(made.rundir)
    return made


def test_status_parses_only_what_the_journal_has_gained(digested, monkeypatch):
    digested.fail(answer=None)
    parsed, parse = [], journal.decode_event
    monkeypatch.setattr(journal, "decode_event", lambda line: parsed.append(line) or parse(line))
    read_status(digested.rundir, ask_slurm=lambda _: RUNNING)
    assert [type(parse(line)) for line in parsed] == [events.Failed]
    digested.tell(events.Requeued)
    digested.start_job()
    with digested.file.open("a") as file:
        file.write('{"event": "Fini')
    assert_digest_is_true(digested.rundir)


def test_the_lines_of_a_deposed_writer_leave_the_digest(digested):
    seen = journal.read(digested.rundir)
    digested.train(30_000, save_every=250)
    digested.finish()
    following = cache(digested.rundir)
    assert following.finished
    journal.Journal.claim(digested.rundir, seen, events.Requeued())
    assert following.update(digested.rundir) == [(seen.epoch + 1, events.Requeued())]
    assert following.state == "requeued"
    assert_digest_is_true(digested.rundir)


@pytest.mark.parametrize("damage", ["", "[]", '{"is": "os"}', "another run", "unwritable"])
def test_a_bad_digest_changes_nothing(digested, tmp_path, damage):
    path = digested.rundir.path / CACHE_FILE
    if damage == "another run":
        cache((other := long_campaign(tmp_path / "other", 19_000, nodes=4)).rundir)
        shutil.copy(other.rundir.path / CACHE_FILE, path)
    elif damage == "unwritable":
        path.unlink()
        path.mkdir()
    else:
        path.write_text(damage)
    assert_digest_is_true(digested.rundir)


def test_a_newer_journal_is_refused_despite_the_digest(digested):
    digested.take_over()
    digested.file.write_text('{"format": 2}\n')
    with pytest.raises(NewerFormatError):
        read_status(digested.rundir)


def test_an_ailing_node_that_a_spare_replaces_is_named(campaign, say):
    campaign.train(50)
    campaign.tell(events.NodeAiling, node=1, host="n1", reason="2 uncorrectable errors")
    campaign.tell(events.Drained, step=50, training_seconds=50)
    campaign.tell(events.Restarted, rung="spare")
    campaign.start_workers("memory")
    campaign.tell(events.PhaseBegan, step=51, changes="a batch of 64")
    history = RunState.read(campaign.rundir)
    assert history.recoveries == [Recovery("gpu_errors", "spare", None, "n1", 10, 0)]
    assert history.bad_hosts == ["n1"]
    story = say("logs", campaign.rundir)
    assert "(n1) is ailing: 2 uncorrectable errors." in story
    assert "phase from step 51: a batch of 64" in story


def test_the_work_behind_a_rewind_counts_as_redone(campaign, say):
    campaign.train(1000, save_every=100, stall=0)
    campaign.finish()
    campaign.tell(events.Rewound, after=5000, step=400)
    status = read_status(campaign.rundir)
    assert (status.state, status.step, status.seconds_left) == ("stopped", 400, 600)
    assert "Went back to step 400." in say("logs", campaign.rundir)
    campaign.saved = 400
    campaign.tell(events.Launched, name="demo", steps=1000, host="", pid=0, process_started=0)
    campaign.start_job(job_id=None)
    campaign.train(600)
    seconds = read_status(campaign.finish()).seconds
    assert (seconds.training, seconds.redone, seconds.saving) == (1000, 600, 0)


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


def test_the_health_of_1024_nodes_fits_any_screen(tmp_path, say):
    campaign = Campaign(tmp_path, nodes=1024, name="名前" * 30)
    campaign.start_job(job_id=None)
    campaign.now = time.time() - 10
    campaign.train(10)
    campaign.write_health(n700={"uncorrectable_errors": 2}, n9={"utilization": 3})
    status = read_status(campaign.rundir)
    table = status_table(status)
    assert len(table.splitlines()) < 20
    assert "1024 node(s): 2 uncorrectable error(s), 95% busy, 75% memory, 60 C, 5120.0 kW" in table
    assert "n700: 2 uncorrectable" in table and "n9: 3% busy" in table
    nodes = json.loads(say("status", tmp_path, "--json"))["health"]["nodes"]
    assert (len(nodes), nodes["n700"]["uncorrectable_errors"]) == (1024, 2)
    for columns, height in ((80, 24), (200, 60), (30, 8), (2, 1)):
        lines = frame(status, ["first", "the latest\nand its traceback"], columns, height)
        assert len(lines) <= height
        assert all(len(line.encode("gbk")) < columns for line in lines)  # 2 for a wide letter
        if height >= 24:
            assert lines[-1] == "the latest" and any(line.startswith("n700 ") for line in lines)


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ('{"format": 1, "time": 5, "nodes": {"n0": {"utilization": NaN}}}', "days ago"),
        ('{"format": 1, "time": 5, "nodes": {"n0": null}}', None),
        ('{"format": 1, "ti', None),
    ],
)
def test_old_health_says_so_and_damaged_health_is_left_out(campaign, say, content, shown):
    campaign.rundir.health.write_text(content)
    table = say("status", campaign.rundir)
    assert shown in table if shown else "GPUs" not in table
