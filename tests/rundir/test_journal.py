import json
from pathlib import Path

import pytest

from monarch_slurm import InputError, Run
from monarch_slurm.run.liveness import this_process
from monarch_slurm.rundir import RunDir, events, journal
from monarch_slurm.rundir.events import EVENT_TYPES
from monarch_slurm.rundir.journal import DeposedError, Journal

STOP, CANCEL = events.StopRequested(), events.CancelRequested()


@pytest.fixture
def rundir(tmp_path):
    made = RunDir(tmp_path)
    made.create()
    return made


def claim(rundir, *first):
    return Journal.claim(rundir, journal.read(rundir), *first)


def test_only_one_of_two_claims_wins(rundir):
    seen = journal.read(rundir)
    Journal.claim(rundir, seen, STOP)
    with pytest.raises(DeposedError):
        Journal.claim(rundir, seen, CANCEL)
    assert journal.read(rundir).entries == [(1, STOP)]


def test_a_deposed_writer_is_told_and_ignored(rundir):
    old = claim(rundir, STOP)
    claim(rundir, CANCEL)
    old.append(events.Completed())
    assert journal.read(rundir).entries == [(1, STOP), (2, CANCEL)]
    with pytest.raises(DeposedError):
        old.require_current()


def test_torn_and_unknown_lines_are_passed_over(rundir):
    claim(rundir, STOP)
    with (rundir.journal / "000001.jsonl").open("ab") as file:
        file.write(
            b'\0\0\n{"event": "FromTheFuture"}\n{"event": "Completed", "new": 1}\n{"event": "Fin'
        )
    claim(rundir, CANCEL)
    assert [event for _, event in journal.read(rundir).entries] == [
        STOP,
        events.Completed(),
        CANCEL,
    ]


@pytest.mark.parametrize("name", ["journal/000001.jsonl", "progress.json"])
def test_a_newer_format_is_refused(rundir, name):
    (rundir.path / name).write_text(json.dumps({"format": 2}) + "\n")
    with pytest.raises(InputError, match="Upgrade monarch-slurm"):
        Run(rundir.path).status()


def test_a_run_on_another_host_goes_silent_and_never_final(rundir):
    elsewhere = this_process() | {"host": "elsewhere"}
    writer = claim(rundir, events.Launched(name="n", steps=5, time=1, **elsewhere))
    status = Run(rundir.path).status()
    assert status.state == "silent"
    assert status.silent_seconds > 1000
    writer.append(events.JobStarted(nodes=1, **elsewhere))
    assert Run(rundir.path).status().state == "pending"
    with pytest.raises(TimeoutError):
        Run(rundir.path).wait(timeout=0)


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a run directory"):
        Run(tmp_path)


def test_a_journal_of_format_1_is_read_whole(rundir):
    """Its lines are as they were first released. Add to the file, and change nothing in it."""
    frozen = Path(__file__).with_name("journal-format-1.jsonl").read_text()
    (rundir.journal / "000001.jsonl").write_text(frozen)
    read = [{"event": type(e).__name__, **vars(e)} for _, e in journal.read(rundir).entries]
    written = [json.loads(line) for line in frozen.splitlines()[1:]]
    assert all(old.items() <= new.items() for old, new in zip(written, read, strict=True))
    abstract = {"Event", "ProcessEvent"}
    assert {line["event"] for line in written} == EVENT_TYPES.keys() - abstract


def test_a_claim_stands_if_nfs_reports_its_own_link_as_existing(rundir, monkeypatch):
    link = journal.os.link

    def link_twice(source, target):  # as a client does that has missed the server's reply
        link(source, target)
        link(source, target)

    monkeypatch.setattr(journal.os, "link", link_twice)
    claim(rundir, STOP).append(CANCEL)
    assert journal.read(rundir).entries == [(1, STOP), (1, CANCEL)]
