"""A run's status again and again, with few questions to Slurm, whose controller serves everyone."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from monarch_slurm.errors import SlurmError
from monarch_slurm.report import liveness
from monarch_slurm.report.digest import Digest
from monarch_slurm.report.history import RunState
from monarch_slurm.report.status import Status, read_status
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
