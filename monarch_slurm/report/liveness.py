"""Whether anything still works on a run whose journal has no ending."""

import contextlib
import os
import socket
import time
from pathlib import Path
from typing import TypedDict

from monarch_slurm import events
from monarch_slurm.errors import SlurmError
from monarch_slurm.journal import DeposedError, Journal
from monarch_slurm.report.history import History
from monarch_slurm.report.logs import tail
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.commands import JobInfo

SILENT_AFTER_SECONDS = 30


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


def silence(rundir: RunDir, history: History) -> float:
    """Seconds since the run's last sign of life."""
    return max(time.time() - max(history.last_time, rundir.read_progress().time), 0)


def owner_is_alive(rundir: RunDir, history: History) -> bool:
    """Of the process that last took the run on. On another host, only silence tells."""
    owner = history.owner
    if owner is None:
        return False
    if owner.host == socket.gethostname() and _start_ticks(owner.pid) != owner.process_started:
        return False
    return owner.host == socket.gethostname() or silence(rundir, history) < SILENT_AFTER_SECONDS


def ask_slurm(history: History) -> JobInfo | None:
    """As `commands.query`, but another cluster's answer is no answer."""
    assert history.job_id
    if history.cluster not in (None, commands.cluster_name()):
        raise SlurmError(f"Job {history.job_id} belongs to another cluster, {history.cluster}")
    return commands.query(history.job_id)


def record_job_end(
    rundir: RunDir, history: History, info: JobInfo | None
) -> events.Finished | None:
    """The ending of a run whose job is over. It is written down, as Slurm soon forgets a job.

    None if the journal has moved on meanwhile, and knows better.
    """
    if History.read(rundir).record != history.record:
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
        ending = events.Finished(state="failed", error=error + tail(rundir.job_log(history.job_id)))
    with contextlib.suppress(OSError, DeposedError):  # a reader need not be able to write
        Journal.claim(rundir, history.record, ending)
    return ending
