"""Whether anything still works on a run whose journal has no ending."""

import contextlib
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias, TypedDict

from monarch_slurm.errors import SlurmError
from monarch_slurm.run import finish, waiting
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, clock, events
from monarch_slurm.rundir.journal import DeposedError, Journal
from monarch_slurm.rundir.logs import tail
from monarch_slurm.rundir.redaction import Redactor
from monarch_slurm.slurm.commands import JobInfo, QueueSnapshot

SILENT_AFTER_SECONDS = 30

AskSlurm: TypeAlias = Callable[[RunState], JobInfo | None]


@dataclass(frozen=True)
class AwaitedRun:
    dir: str
    state: str


class ProcessIdentity(TypedDict):
    host: str
    pid: int
    process_started: float


def this_process() -> ProcessIdentity:
    pid = os.getpid()
    return {"host": socket.gethostname(), "pid": pid, "process_started": _start_ticks(pid) or 0}


def _start_ticks(pid: int) -> float | None:
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if state == b"Z" else float(fields[18])


def seconds_silent(rundir: RunDir, history: RunState) -> float:
    """Seconds since the run's last sign of life."""
    return max(clock.now() - max(history.last_time, rundir.read_progress().time), 0)


def owner_is_alive(rundir: RunDir, history: RunState) -> bool:
    """Of the process that last took the run on. On another host, only silence tells."""
    owner = history.owner
    if owner is None:
        return False
    if owner.host == socket.gethostname() and _start_ticks(owner.pid) != owner.process_started:
        return False
    return (
        owner.host == socket.gethostname() or seconds_silent(rundir, history) < SILENT_AFTER_SECONDS
    )


def ask_slurm(history: RunState) -> JobInfo | None:
    """None means that Slurm does not know the job. Another cluster's answer is no answer."""
    assert history.job_id
    return QueueSnapshot([history.job_id]).info(history.job_id, history.cluster)


def review_wait(rundir: RunDir, ask: AskSlurm = ask_slurm) -> list[AwaitedRun]:
    """The runs that this one still waits for.

    It also makes up for an ending of theirs that nobody lived to write, or to pass on.
    """
    states = {}
    for other in waiting.awaited_runs(rundir, RunState.read(rundir)):
        history = RunState.read(other)
        if history.batch and not history.finished:
            with contextlib.suppress(SlurmError):
                if (info := ask(history)) is None or info.ended:
                    record_job_end(other, history, info)
        states[str(other)] = "silent" if is_abandoned(other, history) else waiting.state_of(other)
    if states:
        finish.settle(rundir)
    if not states or RunState.read(rundir).finished:
        return []
    return [AwaitedRun(other, state) for other, state in states.items() if state != "completed"]


def is_abandoned(rundir: RunDir, history: RunState) -> bool:
    """Unfinished, with neither a batch job nor a living process to end it."""
    return not (history.finished or history.batch or owner_is_alive(rundir, history))


def record_job_end(
    rundir: RunDir, history: RunState, info: JobInfo | None
) -> events.Finished | None:
    """The ending of a run whose job is over. It is written down, as Slurm soon forgets a job.

    None if the journal has moved on meanwhile, and knows better.
    """
    if RunState.read(rundir).record != history.record:
        return None
    assert history.job_id
    if rundir.requested("cancel", history.launch_epoch):
        ending = events.Finished(state="cancelled")
    elif rundir.requested("stop", history.launch_epoch) and history.job_epoch is None:
        ending = events.Finished(state="stopped")
    elif info and info.state == "CANCELLED":
        ending = events.Finished(state="cancelled")
    else:
        how = (
            f"ended as {info.state}" if info else "has left the queue (cancelled while it waited?)"
        )
        error = (
            f"Job {history.job_id} {how} before the run did. Mend the cause, then start it again."
        )
        # The caller shows this ending, so it must be as redacted as the journal's copy.
        log = Redactor.of_run(rundir).redact(tail(rundir.job_log(history.job_id)))
        ending = events.Finished(state="failed", error=error + log)
    with contextlib.suppress(OSError):  # a reader need not be able to write
        try:
            Journal.claim(rundir, history.record, ending)
        except DeposedError:
            return None
        finish.announce(rundir, ending)
    return ending
