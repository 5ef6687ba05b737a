"""Finds a rank that keeps taking longer than the others over its own work."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from monarch_slurm.actor import Future, ValueMesh
from monarch_slurm.train.reports import OwnTimes

LOOKS_IN_A_ROW = 5
_LOOK_SECONDS = 2
_LEAST_EXCESS_SECONDS = 0.02


@dataclass(frozen=True)
class Slowness:
    rank: int
    ratio: float
    """To the usual rank's time."""
    excess: float
    """Seconds a step."""
    part: str
    """In which most of that arises."""


def slowness_of(times: Sequence[OwnTimes | None]) -> list[Slowness]:
    """Shares differ, so a rank is only as slow as it is both by the step and by the sample."""
    known = {rank: own for rank, own in enumerate(times) if own}
    if len(known) < 2:
        return []
    usual = sorted(known.values(), key=lambda own: own.total)[(len(known) - 1) // 2]
    by_sample = statistics.median_low(own.total / own.samples for own in known.values())
    found = []
    for rank, own in known.items():
        expected = max(usual.total, by_sample * own.samples, 1e-9)
        part = max(own.seconds, key=lambda part: own.seconds[part] - usual.seconds[part])
        found.append(Slowness(rank, own.total / expected, own.total - expected, part))
    return sorted(found, key=lambda slowness: -slowness.ratio)


class Stragglers:
    def __init__(
        self, ask: Callable[[], Future[ValueMesh[OwnTimes | None]]], limit: float | None
    ) -> None:
        self._ask, self._limit = ask, limit
        self._asked: Future[ValueMesh[OwnTimes | None]] | None = None
        self._asked_at = time.monotonic()
        self._streaks: Counter[int] = Counter()
        self._named: set[int] = set()

    def look(self) -> list[Slowness]:
        """Now and then, all ranks' slowness, the slowest first."""
        if self._asked and self._asked._is_ready():
            asked, self._asked = self._asked, None
            return slowness_of(asked.get().values())
        if not self._asked and time.monotonic() - self._asked_at > _LOOK_SECONDS:
            self._asked, self._asked_at = self._ask(), time.monotonic()
        return []

    def judge(self, ranks: Sequence[Slowness]) -> Slowness | None:
        """A rank that has now been too slow for long enough. Each is named once."""
        limit = self._limit or float("inf")
        slow = [own for own in ranks if own.ratio > limit and own.excess > _LEAST_EXCESS_SECONDS]
        self._streaks = Counter({own.rank: self._streaks[own.rank] + 1 for own in slow})
        due = [own for own in slow if self._streaks[own.rank] >= LOOKS_IN_A_ROW]
        news = next((own for own in due if own.rank not in self._named), None)
        self._named.update(own.rank for own in due)
        return news
