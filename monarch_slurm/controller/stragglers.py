"""Finds a rank that keeps taking longer than the others over its own work."""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from monarch_slurm.actor import Future
from monarch_slurm.train.folds import Timing
from monarch_slurm.train.reports import OwnTimes

LOOKS_IN_A_ROW = 5
_LOOK_SECONDS = 2
_HOSTS_A_SECOND = 128
_RATIO = attrgetter("ratio")
_LEAST_EXCESS_SECONDS = 0.02


@dataclass(frozen=True)
class Slowness:
    rank: int
    place: int
    """That of its host among the hosts."""
    ratio: float
    """To the usual rank's time."""
    excess: float
    """Seconds a step."""
    part: str
    """In which most of that arises."""


def slowness_of(timings: Sequence[Timing | None]) -> list[Slowness]:
    """Each host's slowest rank, the slowest first.

    Shares differ, so a rank is only as slow as it is both by the step and by the sample.
    """
    if not (known := {place: timing for place, timing in enumerate(timings) if timing}):
        return []
    usuals = sorted((timing.usual for timing in known.values()), key=lambda own: own.total)
    usual = usuals[(len(known) - 1) // 2]
    by_sample = statistics.median_low(timing.usual_by_sample for timing in known.values())

    def slowness(place: int, rank: int, own: OwnTimes) -> Slowness:
        expected = max(usual.total, by_sample * own.samples, 1e-9)
        part = max(own.seconds, key=lambda part: own.seconds[part] - usual.seconds[part])
        return Slowness(rank, place, own.total / expected, own.total - expected, part)

    found = [
        max((slowness(place, *item) for item in timing.slowest.items()), key=_RATIO)
        for place, timing in known.items()
    ]
    return sorted(found, key=_RATIO, reverse=True)


class Stragglers:
    def __init__(
        self, ask: Callable[[], Future[list[Timing | None]]], limit: float | None, hosts: int = 1
    ) -> None:
        self._ask, self._limit = ask, limit
        self._asked: Future[list[Timing | None]] | None = None
        self._asked_at = time.monotonic()
        self._period = max(_LOOK_SECONDS, hosts / _HOSTS_A_SECOND)
        self._streaks: Counter[int] = Counter()
        self._named: set[int] = set()

    def look(self) -> list[Slowness]:
        """Now and then, each host's slowest rank, the slowest first."""
        if self._asked and self._asked._is_ready():
            asked, self._asked = self._asked, None
            return slowness_of(asked.get())
        if not self._asked and time.monotonic() - self._asked_at > self._period:
            self._asked, self._asked_at = self._ask(), time.monotonic()
        return []

    def judge(self, ranks: Sequence[Slowness]) -> Slowness | None:
        """The rank of a host that has now been too slow for long enough. Each is named once."""
        limit = self._limit or float("inf")
        slow = [own for own in ranks if own.ratio > limit and own.excess > _LEAST_EXCESS_SECONDS]
        self._streaks = Counter({own.place: self._streaks[own.place] + 1 for own in slow})
        due = [own for own in slow if self._streaks[own.place] >= LOOKS_IN_A_ROW]
        news = next((own for own in due if own.place not in self._named), None)
        self._named.update(own.place for own in due)
        return news
