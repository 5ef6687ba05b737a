"""A generation's writing, in order and off the controller's other threads: curves and commits."""

import contextlib
import math
import pickle
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from monarch_slurm.checkpoint import catalog, storage
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.controller.context import ControllerContext
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import clock, events, journal
from monarch_slurm.rundir.outage import wait_for_filesystem, why_unusable
from monarch_slurm.rundir.tfevents import EventWriter
from monarch_slurm.worker.protocol import SaveFailed, ShardWritten, StepsDone, Validated

SaveOutcome = events.CheckpointCommitted | events.CheckpointFailed

_MAX_UNWRITTEN_POINTS = 100_000
_RETRY_SECONDS = 10


class _Point(NamedTuple):
    step: int
    scalars: dict[str, float]
    texts: dict[str, str] | None
    wall_time: float


class MetricsLog:
    """Points that TensorBoard's folder refuses are kept, and written once it takes them again."""

    def __init__(self, setting: ControllerContext, tell: Callable[[events.Event], None]) -> None:
        self._tell = tell
        self._rundir = setting.rundir
        self._recipe = setting.stored.recipe
        self._journal = setting.journal
        self._origin = setting.known.origin
        self._thread = ThreadPoolExecutor(1, "recorder")
        self._curves: EventWriter | None = None
        self._open_curves: Callable[[], None] | None = None
        """Set from `begin` until the generation's event file is open."""
        self._unwritten: deque[_Point] = deque(maxlen=_MAX_UNWRITTEN_POINTS)
        self._retry_at = -math.inf
        self._last_step = self._logged_step = 0
        self._warned = self._has_lost_patience = False
        self._outage_ended = -math.inf

    def begin(
        self,
        generation: int,
        resumed_step: int,
        last_step: int,
        recent: Sequence[StepsDone | Validated],
    ) -> None:
        """`recent` reports came with a snapshot, and are logged if they never were."""
        self._last_step = last_step

        def open_curves() -> None:
            self._journal.require_current()
            self._curves = curves = EventWriter(self._rundir.tensorboard, generation, resumed_step)
            self._open_curves = None
            later = [*self._unwritten]
            self._unwritten.clear()
            for report in recent:
                if isinstance(report, StepsDone):
                    missing = [done for done in report.steps if done.step > curves.logged_step]
                    self._add_report(replace(report, steps=missing))
                elif report.position.step > max(curves.validated_step, curves.logged_step - 1):
                    self._add_report(report)
            self._unwritten += later

        def prepare() -> None:
            self._journal.require_current()
            self._open_curves = open_curves
            with contextlib.suppress(OSError):
                catalog.remove_unfinished(self._rundir, generation - 1)

        self._thread.submit(self._log, prepare)

    def log_recovery(self, step: int) -> None:
        def log() -> None:
            recoveries = RunState.read(self._rundir).recoveries
            if recoveries and (last := recoveries[-1]).seconds is not None:
                scalars = {
                    "seconds": last.seconds,
                    "steps_lost": last.steps_lost or 0,
                    "count": len(recoveries),
                }
                self._add(step, {f"recovery/{name}": value for name, value in scalars.items()})

        self._thread.submit(self._log, log)

    def log_latest(self, scalars: dict[str, float], texts: dict[str, str] | None = None) -> None:
        def log() -> None:
            if self._logged_step:
                self._add(self._logged_step, scalars, texts)

        self._thread.submit(self._log, log)

    def log(self, report: StepsDone | Validated) -> None:
        self._thread.submit(self._log, partial(self._add_report, report))

    def commit(
        self,
        checkpoint: Checkpoint,
        replies: list[ShardWritten | SaveFailed],
        ordered_at: float,
        began: float,
    ) -> Future[SaveOutcome]:
        return self._thread.submit(self._commit, checkpoint, replies, ordered_at, began)

    def close(self) -> None:
        self._thread.shutdown()
        self._log(self._write_points)
        if self._curves:
            with contextlib.suppress(OSError):
                self._curves.close()

    def _log(self, work: Callable[[], None]) -> None:
        """Does some work for TensorBoard, and writes the points that are waiting. Never raises."""
        try:
            work()
            if time.monotonic() >= self._retry_at:
                self._write_points()
        except journal.DeposedError:
            pass  # the supervisor notices this too, and ends the process
        except Exception as error:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            if not self._warned:
                self._warned = True
                self._tell(events.TensorBoardFailing(reason=f"{type(error).__name__}: {error}"))

    def _write_points(self) -> None:
        if self._open_curves:
            self._open_curves()
        while self._curves and self._unwritten:
            point = self._unwritten.popleft()
            try:
                self._curves.add(*point)
            except OSError:  # after any other error, the point itself is at fault
                self._unwritten.appendleft(point)
                raise

    def _sync_points(self) -> None:
        self._write_points()
        if self._curves:
            self._curves.sync()

    def _add(
        self, step: int, scalars: dict[str, float], texts: dict[str, str] | None = None
    ) -> None:
        self._unwritten.append(_Point(step, scalars, texts, time.time()))

    def _add_report(self, report: StepsDone | Validated) -> None:
        self._logged_step = max(self._logged_step, report.position.step)
        if isinstance(report, Validated):
            texts = {f"samples/{number}": text for number, text in enumerate(report.texts)}
            self._add(report.position.step, report.scalars, texts)
            return
        goodput = min(report.position.training_seconds / max(clock.now() - self._origin, 1e-9), 1)
        for done in report.steps:
            is_due = done.step % self._recipe.train.log_every == 0 or done.step == self._last_step
            scalars = {
                **done.scalars,
                "performance/step_time": done.seconds,
                "performance/goodput": goodput,
            }
            kept = {
                tag: v
                for tag, v in scalars.items()
                if is_due or tag.startswith(("validation/", "recovery/"))
            }
            if kept:
                self._add(done.step, kept)

    def _commit(
        self,
        checkpoint: Checkpoint,
        replies: list[ShardWritten | SaveFailed],
        ordered_at: float,
        began: float,
    ) -> SaveOutcome:
        written = [reply for reply in replies if isinstance(reply, ShardWritten)]
        try:
            if len(written) < len(replies):
                raise OSError(next(r.reason for r in replies if isinstance(r, SaveFailed)))
            self._log(self._sync_points)  # steps up to a checkpoint are never logged again
            storage.write_metadata(
                checkpoint, [pickle.loads(w.shard) for w in written], written[0].position
            )
            self._journal.require_current()
            checkpoint.publish()
        except OSError as error:
            is_passing = self._met_outage(ordered_at)
            shutil.rmtree(checkpoint.partial, ignore_errors=True)
            if not (is_passing and checkpoint.path.is_dir()):  # else it began after the rename
                return events.CheckpointFailed(
                    step=checkpoint.step, reason=str(error), is_passing=is_passing
                )
        self._has_lost_patience = False
        rules = self._recipe.checkpoint
        try:
            catalog.prune(self._rundir, rules.keep, keep_every=rules.keep_every)
        except OSError as error:
            print(f"Cannot remove an old checkpoint: {error}", file=sys.stderr)
        journal.reserve_space(self._rundir)  # a full disk may have used up the last reserve
        seconds, path = round(time.monotonic() - began, 3), checkpoint.relative_path
        return events.CheckpointCommitted(step=checkpoint.step, path=path, seconds=seconds)

    def _met_outage(self, ordered_at: float) -> bool:
        """Waits for its end, if one is under way."""
        if not self._has_lost_patience and why_unusable(self._rundir):
            self._has_lost_patience = bool(wait_for_filesystem(self._rundir))
            self._outage_ended = time.monotonic()
        return ordered_at < self._outage_ended and not self._has_lost_patience
