"""Passes a person's request for a profile on to the workers, and knows how long it slows them."""

import contextlib
import time
from dataclasses import replace

from monarch_slurm.actor import Future, ValueMesh
from monarch_slurm.errors import NewerFormatError
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.profiles import ProfileSlot
from monarch_slurm.worker.protocol import WorkerActor

_LOOK_SECONDS = 1


class Profiling:
    def __init__(self, rundir: RunDir, generation: int, trainers: WorkerActor) -> None:
        self.is_on = False
        """Until a step after the traces are written. Pauses meanwhile say nothing of the run."""
        self._rundir = rundir
        self._slot = ProfileSlot(rundir, generation)
        self._trainers = trainers
        self._looked_at = time.monotonic()
        self._written: Future[ValueMesh[None]] | None = None
        self._last_slow_step = 0

    def advance(self, step: int, steps_left: int) -> None:
        """Given the last step that is reported, and the number that are yet to be granted."""
        if self._written and self._written.done():
            self._written, self._last_slow_step = None, step + 1
            self._close()
        if self._written:
            return
        self.is_on = self.is_on and step < self._last_slow_step
        if steps_left > 0 and time.monotonic() - self._looked_at > _LOOK_SECONDS:
            self._looked_at = time.monotonic()
            if self._slot.is_waiting():
                self._begin(steps_left)

    def _begin(self, steps_left: int) -> None:
        try:
            request = self._slot.take()
        except (OSError, ValueError, TypeError, NewerFormatError):  # withdrawn, or not ours
            self._close()
            return
        request = replace(request, steps=min(request.steps, steps_left))
        self._written, self.is_on = self._trainers.profile.call(self._rundir, request), True

    def _close(self) -> None:
        with contextlib.suppress(OSError):
            self._slot.close()
