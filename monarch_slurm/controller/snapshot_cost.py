"""Measures what a snapshot costs: the time by which it lengthens training.

That is the pause between two steps, plus the time by which the steps that run beside the
background copy take longer than other steps. It is measured alike for every kind of worker.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from monarch_slurm.worker.protocol import SnapshotKept, StepMetrics

_FIRST_USES = 2  # the first snapshot in each slot also allocates and pins the buffer
_KEPT_SNAPSHOTS = 9
_KEPT_STEPS = 16


@dataclass
class _Measurement:
    """One snapshot, and the seconds of the steps between it and the next."""

    step: int
    kept: SnapshotKept | None = None
    is_first_use: bool = False
    beside: list[float] = field(default_factory=list)
    """The steps that ran while it was being copied."""
    after: deque[float] = field(default_factory=deque)
    """The latest of the other steps. Until the snapshot is `kept`, all steps are here."""

    def sort_steps(self) -> None:
        if self.kept:
            uncovered = self.kept.background_seconds - sum(self.beside)
            while self.after and uncovered > 0:
                self.beside.append(self.after.popleft())
                uncovered -= self.beside[-1]
            while len(self.after) > _KEPT_STEPS:
                self.after.popleft()

    def cost(self, usual_step: float | None) -> float:
        """Copying can delay the steps by no more than it lasts, which is assumed while in doubt."""
        assert self.kept
        delay = self.kept.background_seconds
        if usual_step is not None and sum(self.beside) >= delay:
            delay = min(max(sum(self.beside) - len(self.beside) * usual_step, 0), delay)
        return self.kept.seconds + delay


class SnapshotCost:
    """The typical cost of a generation's latest snapshots.

    If snapshots are so frequent that no step runs without one, the cost is overstated. That
    lengthens the interval until there are steps to compare with.
    """

    def __init__(self) -> None:
        self._latest: deque[_Measurement] = deque(maxlen=_KEPT_SNAPSHOTS)
        self._kept_count = 0
        self._steps: deque[float] = deque(maxlen=_KEPT_STEPS)

    def note_order(self, step: int) -> None:
        """Note that a snapshot will be taken after this step."""
        self._latest.append(_Measurement(step))

    def note_kept(self, step: int, kept: SnapshotKept) -> None:
        """Note the times of the snapshot that was taken after this step."""
        self._kept_count += 1
        for snapshot in self._latest:
            if snapshot.step == step:
                snapshot.kept, snapshot.is_first_use = kept, self._kept_count <= _FIRST_USES
                snapshot.sort_steps()

    def note_steps(self, steps: Sequence[StepMetrics]) -> None:
        for done in steps:
            self._steps.append(done.seconds)
            if last := next((s for s in reversed(self._latest) if s.step < done.step), None):
                last.after.append(done.seconds)
        for snapshot in self._latest:
            snapshot.sort_steps()

    def seconds(self) -> float | None:
        """The cost of one snapshot, or None if none has been measured."""
        others = [seconds for s in self._latest if s.kept for seconds in s.after]
        usual_step = statistics.median(others) if others else None
        costs = [s.cost(usual_step) for s in self._latest if s.kept and not s.is_first_use]
        return statistics.median_low(costs) if costs else None

    def background_seconds(self) -> float:
        """How long a snapshot is usually copied beside the steps, or 0 if that is unknown."""
        times = [s.kept.background_seconds for s in self._latest if s.kept and not s.is_first_use]
        return statistics.median_low(times or [0])

    def step_seconds(self) -> float:
        """The usual time of a step, or 0 if none has been reported."""
        return statistics.median_low(self._steps or [0])
