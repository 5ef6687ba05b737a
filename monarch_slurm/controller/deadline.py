"""When to start the last save of a job."""

import contextlib
import math
import time
from collections.abc import Sequence

from monarch_slurm.errors import SlurmError
from monarch_slurm.slurm.commands import JobInfo
from monarch_slurm.slurm.job import SlurmJob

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
