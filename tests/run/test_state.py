"""The fold of the journal, and its cache."""

import shutil
import zlib
from dataclasses import fields, replace

import pytest

from monarch_slurm.errors import NewerFormatError, SlurmError
from monarch_slurm.run.goodput import TimeLedger
from monarch_slurm.run.recovery_phases import RecoveryPhases
from monarch_slurm.run.state import CACHE_FILE, CACHE_VERSION, Crash, Recovery, RunState
from monarch_slurm.run.status import read_status
from monarch_slurm.rundir import events, journal
from tests.support.run_directories import long_campaign


def unreachable(_):
    raise SlurmError("slurmctld is down")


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
    read_status(digested.rundir, ask_slurm=unreachable)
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
    phases = RecoveryPhases(noticing=0, queued=0, first_step=0)
    assert history.recoveries == [Recovery("gpu_errors", "spare", None, "n1", 10, 0, phases=phases)]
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


def test_the_cache_has_a_new_version_when_its_fields_change():
    """If this fails, raise CACHE_VERSION and then put the new pair here."""
    cached = (RunState, TimeLedger, Recovery, Crash, journal.Record)
    names = " ".join(field.name for kind in cached for field in fields(kind))
    assert (CACHE_VERSION, zlib.crc32(names.encode())) == (4, 2770234490)
