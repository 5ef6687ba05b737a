"""A run's status again and again, with few questions to Slurm, whose controller serves everyone.

Whether a run directory is free for a launch or a rewind.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from monarch_slurm.errors import InputError, SlurmError
from monarch_slurm.run import liveness
from monarch_slurm.run.state import Digest, RunState
from monarch_slurm.run.status import Status, read_status
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.commands import JobInfo

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 5, 30


@dataclass(frozen=True)
class _Answer:
    content: JobInfo | SlurmError | None
    wait: float
    expiry: float


class CachedSlurmQuery:
    """Stands in for `ask_slurm`, and repeats the last answer for longer and longer."""

    def __init__(
        self,
        ask: liveness.AskSlurm = liveness.ask_slurm,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._ask, self._clock = ask, clock
        self._known: dict[object, _Answer] = {}

    def __call__(self, history: RunState) -> JobInfo | None:
        subject = (history.job_id, history.job_epoch)
        known = self._known.get(subject)
        if known is None or self._clock() >= known.expiry:
            wait = min(2 * known.wait, _LONGEST_WAIT_SECONDS) if known else _FIRST_WAIT_SECONDS
            try:
                content: JobInfo | SlurmError | None = self._ask(history)
            except SlurmError as error:
                content = error
            known = self._known[subject] = _Answer(content, wait, self._clock() + wait)
        if isinstance(known.content, SlurmError):
            raise SlurmError(str(known.content))
        return known.content


def reconcile(rundir: RunDir, *, ask_slurm: liveness.AskSlurm = liveness.ask_slurm) -> Status:
    """Record what has happened to a run while no process of it was alive, and return its status."""
    return read_status(rundir, ask_slurm=ask_slurm)


def reconcile_wait(rundir: RunDir) -> list[liveness.AwaitedRun]:
    """Release or fail a held run if that is due, and return the runs that it still waits for."""
    return liveness.review_wait(rundir)


def poll_status(rundir: RunDir, pause: float) -> Iterator[Status]:
    """Up to the run's last, or to one that shows a local run's process to be gone."""
    ask_slurm = CachedSlurmQuery()
    while True:
        yield (status := read_status(rundir, ask_slurm=ask_slurm))
        if status.finished:
            return
        if status.state == "silent" and liveness.is_abandoned(rundir, Digest.read(rundir).history):
            return
        time.sleep(_FIRST_WAIT_SECONDS if status.waiting_for else pause)  # that reads other runs


_ADVICE = "End that with `monarch-slurm stop`, or choose another run.dir."


def require_inactive(
    rundir: RunDir, own_job_id: str | None = None, advice: str = _ADVICE
) -> RunState:
    history = RunState.read(rundir)
    taken = [path for path in (rundir.recipe, rundir.progress, rundir.inputs) if path.exists()]
    if taken and not rundir.journal.is_dir():
        raise InputError(f"run.dir: {taken[0]} would be overwritten. Choose another run.dir.")
    if rundir.slurm.is_dir() and rundir.holds_runs():
        raise InputError(
            f"run.dir: {rundir} holds a sweep. Use `sweep`, or choose another run.dir."
        )
    if history.finished or history.owner is None:
        return history
    if history.batch and history.job_id != own_job_id:
        status = read_status(rundir)
        if not status.finished:
            raise in_use_error(rundir, f"job {history.job_id}, which is {status.state}", advice)
        return RunState.read(rundir)
    if liveness.owner_is_alive(rundir, history):
        raise in_use_error(rundir, f"process {history.owner.pid} on {history.owner.host}", advice)
    return history


def in_use_error(rundir: RunDir, user: str, advice: str = _ADVICE) -> InputError:
    return InputError(f"{rundir} is in use by {user}. {advice}")
