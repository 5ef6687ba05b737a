"""Notices that the job is to end: by preemption, its time limit, a signal or a person's request."""

import logging
import math
import signal
from collections.abc import Sequence

from monarch_slurm.controller.context import ControllerContext, GenerationView
from monarch_slurm.controller.timing import Timeouts
from monarch_slurm.errors import SlurmError
from monarch_slurm.recovery.journal_owner import pending_request
from monarch_slurm.recovery.observations import JobEnding, JobSignalled, Observation
from monarch_slurm.rundir import events
from monarch_slurm.slurm.commands import JobInfo
from monarch_slurm.slurm.job import SlurmJob
from monarch_slurm.slurm.signals import SignalRecorder

logger = logging.getLogger(__name__)

_REFRESH_SECONDS = 300


def save_margin(
    save_seconds: Sequence[float],
    longest_pause: float,
    time_limit: float,
    requeue_seconds: float = Timeouts.requeue,
) -> float:
    """The seconds to reserve for the steps under way, a running save and one more, with slack."""
    guess = min(max(time_limit / 10, 5), 900)
    saving = 3 * max(save_seconds[-5:]) if save_seconds else guess
    return min(saving + 3 * longest_pause + 2 * requeue_seconds, time_limit / 2)


class TerminationMonitor:
    """Reports each reason to end the job once. It polls Slurm rarely, to spare slurmctld."""

    def __init__(
        self, context: ControllerContext, job: SlurmJob | None, signals: SignalRecorder
    ) -> None:
        self._context, self._job, self._signals = context, job, signals
        self._reported: set[object] = set()
        self._has_unexplained_signal = False
        self._asked_at = -math.inf
        self._job_ends_at = self._time_limit = math.inf

    def request(self) -> events.Event | None:
        """Report a person's request to stop or cancel the run."""
        request = pending_request(self._context.rundir, self._context.state.launch_epoch)
        return request if request and self._is_new(type(request)) else None

    def signal(self) -> JobSignalled | None:
        """Report a signal to this process or to the launcher. `reason_for_signal` comes next."""
        assert self._context.state.job_epoch is not None
        asked_to_vacate = self._context.rundir.requested("vacate", self._context.state.job_epoch)
        number = self._signals.take()
        if not (number or (asked_to_vacate and self._is_new("vacate"))):
            return None
        self._has_unexplained_signal = True
        return JobSignalled(reached_workers=number == signal.SIGTERM)

    def reason_for_signal(self) -> Observation | None:
        """After a signal, ask Slurm what it is doing to the job."""
        if not self._has_unexplained_signal:
            return None
        self._has_unexplained_signal, ending = False, None
        if self._job and (info := self._ask_slurm(self._job)):
            has_lost = self._context.state.has_lost_first_node
            ending = self._job.ending(info, has_lost_first_node=has_lost)
        if ending is None or isinstance(ending, events.Interrupted):
            return self._job_ending(ending.cause if ending else "signal")
        return ending

    def deadline(self, view: GenerationView, is_leaving: bool) -> Observation | None:
        """Report when the last save must begin, and later, when no time is left to finish it."""
        if self._job is None:
            return None
        context, steps = self._context, view.steps
        period = _REFRESH_SECONDS if self._job_ends_at < math.inf else 30
        if context.clock.now() - self._asked_at > period:
            self._ask_slurm(self._job)
        if is_leaving:
            if self._seconds_left() > context.timeouts.requeue:
                return None
            return events.Drained(step=view.step, problem="The job ran out of time.")
        pause = 0.0
        if steps:
            pause = max(steps.longest_pause * steps.grants_ahead / 2, steps.longest_validation)
        saves, reserve = context.state.save_seconds, context.timeouts.requeue
        margin = save_margin(saves, pause, self._time_limit, reserve)
        if self._seconds_left() > margin:
            return None
        self._ask_slurm(self._job)  # the limit may have been raised
        return None if self._seconds_left() > margin + 2 else self._job_ending("time_limit")

    def _seconds_left(self) -> float:
        return self._job_ends_at - self._context.clock.now()

    def _ask_slurm(self, job: SlurmJob) -> JobInfo | None:
        self._asked_at = self._context.clock.now()
        try:
            info = job.info()
        except SlurmError as error:
            logger.warning("Cannot ask Slurm about job %s: %s", job.id, error)
            return None
        if info.running:
            left = math.inf if info.seconds_left is None else info.seconds_left
            self._job_ends_at, self._time_limit = self._asked_at + left, info.time_limit or math.inf
        return info

    def _job_ending(self, cause: events.InterruptionCause) -> JobEnding | None:
        return JobEnding(cause) if self._is_new(JobEnding) else None

    def _is_new(self, reason: object) -> bool:
        is_new = reason not in self._reported
        self._reported.add(reason)
        return is_new
