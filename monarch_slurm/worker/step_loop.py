"""Runs a learner's steps, and reads each one's figures once the next is under way.

The built-in trainer's steps, as a profile sees them.
"""

import math
import resource
from collections import deque
from collections.abc import Callable, Set
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.recipe.phases import mixture_starts, sample_numbers_at
from monarch_slurm.train.optimizer import learning_rate
from monarch_slurm.train.step import TrainEngine
from monarch_slurm.train.timing import AsyncMetrics, Moment, now, seconds_between
from monarch_slurm.worker.integrity import Audit
from monarch_slurm.worker.profiling import Tracer
from monarch_slurm.worker.protocol import STALL, NonFiniteLossError, StepMetrics, StepsDone, in_step

_MEMORY = "performance/memory_gib"
_WEIGHT = "weight"


@dataclass(frozen=True)
class _Unread:
    reading: AsyncMetrics
    moments: list[Moment]
    """The step's start, and the two ends of its wait for a copy of the state."""
    stall: float
    batch: range
    ends_grant: bool


class StepLoop:
    def __init__(
        self,
        learner: TrainEngine,
        position: Position,
        skipped_steps: Set[int],
        audit: Audit | None,
        report: Callable[[StepsDone], None],
    ) -> None:
        self.position = position
        """Of the last step that has been read."""
        self._learner = learner
        self._recipe = learner.recipe
        self._first_step = position.step + 1
        self._skipped_steps = skipped_steps
        self._audit = audit
        self._report = report
        self._unread: deque[_Unread] = deque()
        self._unreported: list[StepMetrics] = []
        if starts := mixture_starts(self._recipe, position.step, position.samples):
            # The past may be another run's, with other batches than this recipe has.
            learner.feed.start_mixtures_at(starts | dict(position.mixture_starts))

    @property
    def steps_begun(self) -> int:
        return self.position.step + len(self._unread)

    def finish(self) -> Position:
        """Also report the steps of a grant that was cut short."""
        self.settle()
        if self._unreported:
            self._report(StepsDone(self.position, self._unreported))
        return self.position

    def train(self, last_step: int, wait_for_copy: Callable[[], None]) -> None:
        """The grant is reported at its end if the device has kept up, and else during the next."""
        while (step := self.steps_begun + 1) <= last_step:
            if step in self._skipped_steps:
                self.settle()
                self._advance(StepMetrics(step, 0, {"train/skipped": 1}), step == last_step)
                self._learner.end_step(step)
                continue
            try:
                with in_step(step):
                    self._start(step, wait_for_copy, step == last_step)
            except Exception:
                self.settle()  # weights that were not finite would be the true cause
                raise
            # A recovery is timed by its first step, and a rehearsal stops granting.
            if step == self._first_step or self._audit:
                self.settle()
            elif len(self._unread) > 1:
                self._read()
        if self._unread and self._unread[0].reading.is_ready():
            self._read()

    def settle(self) -> Position:
        """Read all steps. Only after that is the state known to be fit for saving."""
        while self._unread:
            self._read()
        return self.position

    def _start(self, step: int, wait_for_copy: Callable[[], None], ends_grant: bool) -> None:
        used = self._unread[-1].batch.stop if self._unread else self.position.samples
        device, batch = self._learner.device, sample_numbers_at(self._recipe, step, used)
        moments = [now(device)]

        def timed_wait() -> None:
            moments.append(now(device))
            wait_for_copy()
            moments.append(now(device))

        figures = self._learner.step(step, batch, timed_wait)
        named = {f"train/{name}": figure for name, figure in figures.items()}
        named[_WEIGHT] = self._learner.last_weight
        if ends_grant:
            named[_MEMORY] = _peak_gib(device)
        try:
            self._learner.end_step(step)
        finally:  # the step has been applied, whatever becomes of a synchronisation
            stall = self._learner.team.take_stall()
            self._unread.append(
                _Unread(AsyncMetrics(named, device), moments, stall, batch, ends_grant)
            )

    def _read(self) -> None:
        unread, step = self._unread.popleft(), self.position.step + 1
        scalars = unread.reading.read()
        loss, norm = scalars["train/loss"], scalars["train/grad_norm"]
        if not math.isfinite(loss + norm):
            self._unread.clear()
            with in_step(step):
                raise NonFiniteLossError(step, loss, norm)
        if scalars.pop(_WEIGHT):
            self.position = replace(self.position, loss=loss)
        else:  # nothing in the batch counted, and a mean over nothing is not 0
            scalars = {tag: v for tag, v in scalars.items() if not tag.startswith("train/")}
        began, waited_from, waited_to = unread.moments
        seconds = seconds_between(began, unread.reading.taken_at)
        self._learner.stopwatch.read_step()
        scalars |= {STALL: unread.stall} if unread.stall else {}
        waited = unread.stall + seconds_between(waited_from, waited_to)
        trained = self.position.training_seconds + max(seconds - waited, 0)
        self.position = replace(self.position, training_seconds=trained)
        rates = self._learner.task._throughput(
            len(unread.batch) / seconds, self._learner.team.layout.workers
        )
        scalars |= {f"performance/{name}": rate for name, rate in rates.items()}
        lr = learning_rate(self._recipe.optimizer, step)
        scalars["train/learning_rate"] = self._learner.state.optimizer.rate(lr)
        if self._audit:
            self._audit.note_step(step, loss)
        self._advance(StepMetrics(step, seconds, scalars), unread.ends_grant)

    def _advance(self, metrics: StepMetrics, ends_grant: bool) -> None:
        step, before = metrics.step, self.position
        batch, starts = sample_numbers_at(self._recipe, step, before.samples), before.mixture_starts
        if (phase := self._recipe.phases.get(step)) and phase.mixture:
            starts = (*starts, (step, before.samples))
        self.position = replace(before, step=step, samples=batch.stop, mixture_starts=starts)
        if self._recipe.phases:
            metrics.scalars["train/global_batch"] = len(batch)
        self._unreported.append(metrics)
        if ends_grant:
            done, self._unreported = self._unreported, []
            for earlier in done if _MEMORY in metrics.scalars else ():
                earlier.scalars[_MEMORY] = metrics.scalars[_MEMORY]
            self._report(StepsDone(self.position, done))


def _peak_gib(device: torch.device) -> torch.Tensor:
    """Of the worker that used the most: device memory on GPUs, else resident memory."""
    if device.type == "cuda":
        own = torch.cuda.max_memory_reserved(device)
    else:
        own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.full((), own / 2**30, device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return peak


class TracedStepLoop(StepLoop):
    """A trace is written after the step's clock has stopped, so that is not training time."""

    def __init__(self, tracer: Tracer, *details: Any) -> None:
        super().__init__(*details)
        self._tracer = tracer

    def _start(self, step: int, wait_for_copy: Callable[[], None], ends_grant: bool) -> None:
        with self._tracer.step(step):
            super()._start(step, wait_for_copy, ends_grant)
