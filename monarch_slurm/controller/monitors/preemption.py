"""When to start the last save of a job.

Notices that the job is to end: by a person's request, a signal of Slurm's, or the time limit.
"""

import contextlib
import math
import signal
import time
from collections.abc import Sequence

from monarch_slurm.controller.context import ControllerContext
from monarch_slurm.controller.generation import Generation
from monarch_slurm.errors import SlurmError
from monarch_slurm.recovery.journal_owner import JournalOwner, pending_request
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import events
from monarch_slurm.rundir.events import Event
from monarch_slurm.slurm.commands import JobInfo
from monarch_slurm.slurm.job import SlurmJob
from monarch_slurm.slurm.signals import SignalRecorder

REQUEUE_SECONDS = 3
"""Kept free at the very end, since only a job that still runs can requeue itself."""
_REFRESH_SECONDS = 300


def save_margin(save_seconds: Sequence[float], longest_pause: float, time_limit: float) -> float:
    """Time for the steps already granted, a save in progress and one more, with room to spare."""
    guess = min(max(time_limit / 10, 5), 900)
    saving = 3 * max(save_seconds[-5:]) if save_seconds else guess
    return min(saving + 3 * longest_pause + 2 * REQUEUE_SECONDS, time_limit / 2)


class JobClock:
    """The job's remaining time. Slurm is asked rarely, as its one daemon serves everyone."""

    def __init__(self, job: SlurmJob) -> None:
        self._job = job
        self._asked_at = -math.inf
        self._end = math.inf
        self.time_limit = math.inf

    def refresh(self) -> JobInfo | None:
        self._asked_at = time.monotonic()
        with contextlib.suppress(SlurmError):
            info = self._job.info()
            if info.running:
                self._end = self._asked_at + (
                    math.inf if info.seconds_left is None else info.seconds_left
                )
                self.time_limit = info.time_limit or math.inf
            return info
        return None

    def seconds_left(self) -> float:
        knows_limit = self._end < math.inf
        if time.monotonic() - self._asked_at > (_REFRESH_SECONDS if knows_limit else 30):
            self.refresh()
        return self._end - time.monotonic()


class TerminationMonitor:
    """Each is told once."""

    def __init__(
        self,
        setting: ControllerContext,
        authority: JournalOwner,
        history: RunState,
        job: SlurmJob | None,
        signals: SignalRecorder,
    ) -> None:
        self._setting = setting
        self._authority = authority
        self._history = history
        self._job = job
        self._clock = JobClock(job) if job else None
        self._signals = signals
        self._noticed: set[object] = set()

    def _is_news(self, matter: object) -> bool:
        is_new = matter not in self._noticed
        self._noticed.add(matter)
        return is_new

    def request(self) -> Event | None:
        request = pending_request(self._setting.rundir, self._history.launch_epoch)
        return request if request and self._is_news(type(request)) else None

    def signal(self, generation: Generation) -> Event | None:
        assert self._history.job_epoch is not None
        asked_to_vacate = self._setting.rundir.requested("vacate", self._history.job_epoch)
        number = self._signals.take()
        if not (number or (asked_to_vacate and self._is_news("vacate"))):
            return None
        # The save begins now, since a busy slurmctld could use up the grace time.
        generation.was_signalled |= number == signal.SIGTERM
        generation.draining = True
        info = self._clock.refresh() if self._clock else None
        ending = None
        if self._job and info:
            is_headless = self._authority.has_lost_first_node
            ending = self._job.ending(info, has_lost_first_node=is_headless)
        return self._interruption(ending or events.Interrupted(cause="signal"))

    def _interruption(self, event: Event) -> Event | None:
        if not isinstance(event, events.Interrupted):
            return event
        if not self._is_news("interruption"):
            return None
        can_come_back = self._history.batch or self._job is None
        return event if can_come_back else events.StopRequested()

    def deadline(self, generation: Generation, *, is_leaving: bool) -> Event | None:
        if self._clock is None:
            return None
        seconds_left = self._clock.seconds_left()
        if is_leaving:
            if seconds_left > REQUEUE_SECONDS:
                return None
            return events.Drained(step=generation.step, problem="The job ran out of time.")
        pause = (
            max(leases.longest_pause * leases.grants_ahead / 2, leases.longest_validation)
            if (leases := generation.leases)
            else 0
        )
        margin = save_margin(self._setting.known.save_seconds, pause, self._clock.time_limit)
        if seconds_left > margin:
            return None
        self._clock.refresh()  # the limit may have been raised
        if self._clock.seconds_left() > margin + 2:
            return None
        return self._interruption(events.Interrupted(cause="time_limit"))
