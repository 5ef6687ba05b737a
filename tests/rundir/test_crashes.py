"""Crashes of our own processes: what counts as one, when it is the same, and how it is shown."""

import errno
import json
import os
import subprocess
import sys
import traceback
from dataclasses import replace

import pytest

from monarch_slurm import load_recipe
from monarch_slurm.cli import main
from monarch_slurm.errors import InputError, OutageError, SlurmError
from monarch_slurm.recovery.journal_owner import JournalOwner
from monarch_slurm.recovery.policy import Finish, Limits, PolicyState, decide
from monarch_slurm.report.format import format_event
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, events
from monarch_slurm.rundir.crashes import parse_crash, read_crash_reports, write_crash_report
from monarch_slurm.rundir.journal import DeposedError
from tests.support.run_directories import Campaign
from tests.support.runs import TINY

STARTED = events.JobStarted(host="h", pid=1, process_started=0, nodes=4)
LAUNCHED = events.Launched(host="h", pid=1, process_started=0, name="n", steps=100)
RESTARTED = events.Restarted()
SAVED = events.CheckpointCommitted(step=10, path="", seconds=1)


def traceback_of(error):
    try:
        raise error
    except Exception:
        return traceback.format_exc()


def crash(node=0, process="agent", error=None, **fields):
    found = parse_crash(traceback_of(error or KeyError(f"on node {node}")), process, node)
    return replace(found, host=f"n{node or 0}", **fields)


def last_action(*history):
    run, action = PolicyState(), None
    for event in (LAUNCHED, STARTED, *history):
        run, action = decide(run, event, Limits(max_restarts=3, max_requeues=3))
    return action


@pytest.mark.parametrize(
    "history",
    [
        [crash(0), STARTED, crash(1)],
        [crash(1), RESTARTED, crash(2)],
        [crash(1, at_start=True), STARTED, crash(2, at_start=True)],
        [crash(None, "controller"), crash(None, "controller")],
        [crash(node, "template") for node in (0, 1, 2, 3, 1)],
        [crash(0), STARTED, crash(0, error=ValueError()), STARTED, crash(0)],
        [crash(0), events.Interrupted(cause="preemption"), RESTARTED, crash(1)],
    ],
)
def test_the_same_exception_twice_fails_the_run_with_its_traceback(history):
    assert last_action(*history[:-1]) is None
    action = last_action(*history)
    assert action.state == "failed"
    assert action.error.endswith(history[-1].detail)


@pytest.mark.parametrize(
    "history",
    [
        [crash(node) for node in range(100)],
        [crash(1, at_start=True), RESTARTED, crash(2, at_start=True)],
        [crash(0), STARTED, crash(0, error=ValueError())],
        [crash(0), STARTED, SAVED, crash(0)],
        [crash(0), events.Finished(state="failed"), LAUNCHED, STARTED, crash(0)],
        [crash(1, "template"), crash(1, "template"), RESTARTED, crash(1, "template")],
    ],
    ids=[
        "many at once",
        "a slow starter",
        "another type",
        "a save",
        "relaunch",
        "one node's template",
    ],
)
def test_what_is_not_twice(history):
    assert last_action(*history) is None


def test_a_run_whose_controller_died_before_ending_it_is_not_requeued():
    lost = events.Failed(cause="controller_lost", step=0, detail="", needs_new_job=True)
    twice = [crash(1), RESTARTED, crash(2)]
    assert isinstance(last_action(*twice, lost), Finish)
    assert last_action(*twice, lost) == last_action(*twice)


def test_the_same_means_the_type_and_the_place_and_not_the_message():
    def signature(ours=7, theirs=30, error="OSError: port 4001 on n1", home="/a"):
        text = (
            "a warning\nTraceback (most recent call last):\n"
            f'  File "{home}/monarch_slurm/agent/duty.py", line {ours}, in serve\n    bind()\n'
            f'  File "{home}/socket.py", line {theirs}, in bind\n    fail()\n    ^^^^^^\n{error}\n'
        )
        return parse_crash(text, "agent").signature

    assert signature() == "OSError at duty.py:7, socket.py:30"
    assert signature(error="OSError: port 5002\non n2", home="/b") == signature()
    assert len({signature(), signature(ours=8), signature(theirs=9), signature(error="E")}) == 4


def test_what_follows_from_a_loss_elsewhere_is_no_crash():
    from torch.distributed import DistNetworkError

    errors = [
        DistNetworkError("Failed to recv, got 0 bytes. Connection was likely closed."),
        ConnectionResetError(errno.ECONNRESET, "reset"),
        BrokenPipeError(),
        DeposedError("Another process has taken over."),
        OutageError("/run", "gone"),
        SlurmError("squeue gave no answer"),
        OSError(errno.ESTALE, "stale"),
        InputError(f"Cannot read recipe.json: {OSError(errno.EIO, 'I/O')}."),
    ]
    assert [error for error in errors if parse_crash(traceback_of(error), "agent")] == []
    assert parse_crash("Workers will not be forked.", "template") is None
    assert parse_crash(traceback_of(OSError(errno.ENOSPC, "a node's own disk is full")), "agent")
    mishandled = traceback_of(errors[1]) + "\nDuring handling:\n\n" + traceback_of(KeyError())
    assert parse_crash(mishandled, "agent").signature.startswith("KeyError at")


def test_a_traceback_is_found_behind_the_prefix_that_torch_gives_it():
    plain = traceback_of(KeyError())
    prefixed = "".join(f"[rank0]: {line}" for line in plain.splitlines(keepends=True))
    assert parse_crash(prefixed, "template").traceback == plain.rstrip()


def test_a_huge_or_hostile_message_is_cut_and_cleaned():
    text = crash(error=ValueError("\x1b[2J\udcff" + "x" * 10**6 + " the end")).traceback
    assert len(text.encode()) < 20_000 and "\x1b" not in text
    assert text.startswith("Traceback") and text.endswith("the end")


PROGRAM = """
import os, sys, threading
from monarch_slurm.rundir.crashes import CrashReporter
from monarch_slurm.rundir import RunDir, read_json
rundir = RunDir(sys.argv[1])
CrashReporter(rundir, 1, "agent", 3).install()
def in_thread(work, *args, name=None):
    (thread := threading.Thread(target=work, args=args, name=name)).start()
    thread.join()
"""


@pytest.mark.parametrize(
    ("code", "status", "reported"),
    [
        ("read_json(None)", 1, ["AttributeError"]),
        ("in_thread(read_json, None)", 1, ["AttributeError"]),
        ("in_thread(read_json, None, name='connection')", 0, []),
        ("in_thread(int, 'a thread of a library')", 0, []),
        ("os.rename(rundir.path, f'{rundir}-away'); in_thread(rundir.request, 'stop', 1)", 0, []),
        ("os.rename(rundir.path, f'{rundir}-away'); rundir.request('stop', 1)", 1, []),
    ],
)
def test_which_exceptions_end_a_process_and_leave_a_report(tmp_path, code, status, reported):
    (rundir := RunDir(tmp_path / "run")).create()
    command = [sys.executable, "-c", PROGRAM + code, str(rundir)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == status and "Traceback" in result.stderr
    assert [found.signature.split()[0] for found in read_crash_reports(rundir, 1)] == reported
    if status:  # the launcher reads the log, where there is no report
        assert bool(parse_crash(result.stderr, "agent")) == bool(reported)


def test_a_hundred_agents_are_one_crash_before_and_after_it_is_recorded(tmp_path, capsys):
    def say(*words):
        assert main([*map(str, words)]) == 0
        return capsys.readouterr().out

    def check():
        [shown] = json.loads(say("status", rundir, "--json"))["crashes"]
        assert shown["hosts"] == [f"n{node}" for node in range(100)]
        assert shown["traceback"] == crash(0).traceback
        table, error = say("status", rundir), say("logs", rundir, "--error")
        assert "the agent on n0, n1, n2 and 97 more" in table
        assert "The agent on n0 crashed." in error
        assert table.count("KeyError: 'on node") == error.count("KeyError: 'on node") == 1

    campaign = Campaign(tmp_path / "run", nodes=100, ago=100)
    campaign.start_job(job_id=None)
    rundir, job_epoch = campaign.rundir, RunState.read(campaign.rundir).job_epoch
    for node in range(100):
        write_crash_report(rundir, job_epoch, crash(node))
    (rundir.crash_reports(job_epoch) / "damaged.json").write_bytes(os.urandom(100))
    check()
    for _ in range(2):  # a successor does not record them again
        authority = JournalOwner(rundir, RunState.read(rundir), load_recipe(TINY), None)
        assert authority.record_crashes() is None
    recorded = [e for _, e in RunState.read(rundir).record.entries if isinstance(e, events.Crashed)]
    assert (len(recorded), len([*filter(format_event, recorded)])) == (100, 1)
    check()
    assert RunState.read_cached(rundir).crashes == RunState.read(rundir).crashes
    assert "The agent on n57 crashed.\nTraceback" in say("logs", rundir, "--error", "--host", "n57")


def test_a_crash_is_shown_among_other_errors_and_not_after_a_relaunch(tmp_path, capsys):
    campaign = Campaign(tmp_path / "run")
    campaign.start_job(job_id=None)
    campaign.fail(detail="The first.")
    campaign.tell(events.Crashed, **{k: v for k, v in vars(crash(1)).items() if k != "time"})
    campaign.fail("node_lost", detail=f"Its agent died of {crash(1).signature}.")
    campaign.fail(detail="The last.")
    campaign.finish()
    assert main(["logs", str(campaign.rundir), "--error"]) == 0
    shown = capsys.readouterr().out
    assert crash(1).detail in shown and "2 more followed" in shown
    campaign.tell(events.Launched, name="again", steps=1, host="h", pid=1, process_started=0)
    assert RunState.read(campaign.rundir).crashes == []
