"""Writes a generation's metrics to TensorBoard, on a thread that training never waits for."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from monarch_slurm.controller.context import GenerationContext
from monarch_slurm.rundir import events
from monarch_slurm.rundir.journal import DeposedError
from monarch_slurm.rundir.tfevents import EventWriter
from monarch_slurm.worker.protocol import Report, StepsDone, Validated

_MAX_UNWRITTEN_POINTS = 100_000
_RETRY_SECONDS = 10

_Point = tuple[int, dict[str, float], dict[str, str] | None, float]
"""The step, scalars, texts and wall time."""


class MetricsLog:
    """Queues TensorBoard's points. Those that cannot be written are kept, and tried again."""

    def __init__(self, context: GenerationContext) -> None:
        self.writer = ThreadPoolExecutor(1, "writer")
        """The log's thread. It also commits checkpoints, each after the points queued before it."""
        self._context = context
        self._file: EventWriter | None = None
        self._open_file: Callable[[], None] | None = None
        """Set from `begin` until the generation's event file is open."""
        self._unwritten: deque[_Point] = deque(maxlen=_MAX_UNWRITTEN_POINTS)
        self._retry_at = -math.inf
        self._last_step = self._logged_step = 0
        self._has_warned = False

    def begin(self, resumed_step: int, last_step: int, recent: Sequence[Report]) -> None:
        """Open the event file, and log those of the `recent` reports that were never logged."""
        self._last_step = last_step

        def open_soon() -> None:
            self._open_file = partial(self._open, resumed_step, recent)

        self._submit(open_soon)

    def add_report(self, report: Report) -> None:
        self._submit(partial(self._add_report, report))

    def add_latest(self, scalars: dict[str, float], texts: dict[str, str] | None = None) -> None:
        """Log the scalars and texts at the latest step that has been logged."""

        def add() -> None:
            if self._logged_step:
                self._add(self._logged_step, scalars, texts)

        self._submit(add)

    def add_recovery(self, step: int) -> None:
        """Log the cost of the run's latest recovery, if it has had one."""
        recoveries = self._context.state.recoveries
        if recoveries and (last := recoveries[-1]).seconds is not None:
            scalars = {
                "recovery/seconds": last.seconds,
                "recovery/steps_lost": last.steps_lost or 0,
                "recovery/count": len(recoveries),
            }
            self._submit(partial(self._add, step, scalars))

    def sync(self) -> None:
        """Put all points on the disk. Call it on the writer's thread. It never raises."""

        def write_and_sync() -> None:
            self._write_points()
            if self._file:
                self._file.sync()

        self._attempt(write_and_sync)

    def close(self) -> None:
        self.writer.shutdown()
        self._attempt(self._write_points)
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()

    def _submit(self, work: Callable[[], None]) -> None:
        self.writer.submit(self._attempt, work)

    def _attempt(self, work: Callable[[], None]) -> None:
        """Do some work, and write the points that are waiting. An error is reported only once."""
        try:
            work()
            if self._context.clock.now() >= self._retry_at:
                self._write_points()
        except DeposedError:
            pass  # the controller's loop notices this too, and ends the process
        except Exception as error:
            self._retry_at = self._context.clock.now() + _RETRY_SECONDS
            if not self._has_warned:
                self._has_warned, reason = True, f"{type(error).__name__}: {error}"
                self._context.notify(events.TensorBoardFailing(reason=reason))

    def _open(self, resumed_step: int, recent: Sequence[Report]) -> None:
        context = self._context
        context.journal.require_current()
        folder = context.rundir.tensorboard
        file = self._file = EventWriter(folder, context.generation, resumed_step)
        self._open_file, later = None, list(self._unwritten)
        self._unwritten.clear()
        for report in recent:
            if isinstance(report, StepsDone):
                missing = [done for done in report.steps if done.step > file.logged_step]
                self._add_report(replace(report, steps=missing))
            elif report.position.step > max(file.validated_step, file.logged_step - 1):
                self._add_report(report)
        self._unwritten += later

    def _write_points(self) -> None:
        if self._open_file:
            self._open_file()
        while self._file and self._unwritten:
            point = self._unwritten.popleft()
            try:
                self._file.add(*point)
            except OSError:  # only these are retried: other errors mean a bad point
                self._unwritten.appendleft(point)
                raise

    def _add(
        self, step: int, scalars: dict[str, float], texts: dict[str, str] | None = None
    ) -> None:
        self._unwritten.append((step, scalars, texts, time.time()))

    def _add_report(self, report: Report) -> None:
        self._logged_step = max(self._logged_step, report.position.step)
        if isinstance(report, Validated):
            texts = {f"samples/{number}": text for number, text in enumerate(report.texts)}
            self._add(report.position.step, report.scalars, texts)
            return
        goodput = min(report.position.training_seconds / max(self._context.run_seconds(), 1e-9), 1)
        for done in report.steps:
            timing = {"performance/step_time": done.seconds, "performance/goodput": goodput}
            scalars = done.scalars | timing
            if done.step % self._context.recipe.train.log_every and done.step != self._last_step:
                always = ("validation/", "recovery/")
                scalars = {tag: value for tag, value in scalars.items() if tag.startswith(always)}
            if scalars:
                self._add(done.step, scalars)
