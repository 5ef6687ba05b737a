"""A generation's writing, in order and off the controller's other threads: curves and commits."""

import math
import pickle
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from monarch_slurm import clock, events
from monarch_slurm.checkpoint import catalog, shards
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.controller.curves import Curves
from monarch_slurm.controller.setting import Setting
from monarch_slurm.errors import OutageError
from monarch_slurm.outage import sit_out, why_unusable
from monarch_slurm.report.history import History
from monarch_slurm.train.reports import StepsDone, Validated

SaveOutcome = events.CheckpointCommitted | events.CheckpointFailed


class Recorder:
    def __init__(self, setting: Setting) -> None:
        self._rundir = setting.rundir
        self._recipe = setting.stored.recipe
        self._journal = setting.journal
        self._origin = setting.known.origin
        self._thread = ThreadPoolExecutor(1, "recorder")
        self._curves: Curves | None = None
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
            catalog.remove_unfinished(self._rundir, generation - 1)
            self._curves = curves = Curves(self._rundir.tensorboard, generation, resumed_step)
            for report in recent:
                if isinstance(report, StepsDone):
                    missing = [done for done in report.steps if done.step > curves.logged_step]
                    self._log(replace(report, steps=missing))
                elif report.position.step > max(curves.validated_step, curves.logged_step - 1):
                    self._log(report)

        self._thread.submit(self._at_best, open_curves)

    def log_recovery(self, step: int) -> None:
        def log() -> None:
            recoveries = History.read(self._rundir).recoveries
            if self._curves and recoveries and (last := recoveries[-1]).seconds is not None:
                scalars = {
                    "seconds": last.seconds,
                    "steps_lost": last.steps_lost or 0,
                    "count": len(recoveries),
                }
                self._curves.add(
                    step, {f"recovery/{name}": value for name, value in scalars.items()}
                )

        self._thread.submit(self._at_best, log)

    def log_latest(self, scalars: dict[str, float], texts: dict[str, str] | None = None) -> None:
        def log() -> None:
            if self._curves and self._logged_step:
                self._curves.add(self._logged_step, scalars, texts)

        self._thread.submit(self._at_best, log)

    def log(self, report: StepsDone | Validated) -> None:
        self._thread.submit(self._at_best, lambda: self._log(report))

    def commit(
        self,
        checkpoint: Checkpoint,
        replies: list[bytes | str],
        ordered_at: float,
        began: float,
    ) -> Future[SaveOutcome]:
        return self._thread.submit(self._commit, checkpoint, replies, ordered_at, began)

    def close(self) -> None:
        self._thread.shutdown()
        if self._curves:
            self._at_best(self._curves.close)

    def _at_best(self, work: Callable[[], None]) -> None:
        """A curve is not worth a run."""
        try:
            work()
        except (OSError, OutageError) as error:
            if not self._warned:
                self._warned = True
                print(f"Cannot write to the run directory: {error}", file=sys.stderr)

    def _log(self, report: StepsDone | Validated) -> None:
        if self._curves is None:
            return
        self._logged_step = report.position.step
        if isinstance(report, Validated):
            texts = {f"samples/{number}": text for number, text in enumerate(report.texts)}
            self._curves.add(report.position.step, report.scalars, texts)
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
                self._curves.add(done.step, kept)

    def _commit(
        self,
        checkpoint: Checkpoint,
        replies: list[bytes | str],
        ordered_at: float,
        began: float,
    ) -> SaveOutcome:
        written = [pickle.loads(reply) for reply in replies if not isinstance(reply, str)]
        try:
            if len(written) < len(replies):
                raise OSError(next(reply for reply in replies if isinstance(reply, str)))
            if self._curves:  # steps up to a checkpoint are never trained, or logged, again
                self._at_best(self._curves.sync)
            shards.describe(checkpoint, [shard for shard, _ in written], position=written[0][1])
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
        self._at_best(lambda: catalog.prune(self._rundir, rules.keep, keep_every=rules.keep_every))
        seconds, path = round(time.monotonic() - began, 3), checkpoint.relative_path
        return events.CheckpointCommitted(step=checkpoint.step, path=path, seconds=seconds)

    def _met_outage(self, ordered_at: float) -> bool:
        """Waits for its end, if one is under way."""
        if not self._has_lost_patience and why_unusable(self._rundir):
            self._has_lost_patience = bool(sit_out(self._rundir))
            self._outage_ended = time.monotonic()
        return ordered_at < self._outage_ended and not self._has_lost_patience
