"""Finds a rank that keeps taking longer than the others over its own work."""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from monarch_slurm.actor import Future
from monarch_slurm.worker.agent_side import HostTimes
from monarch_slurm.worker.protocol import RankTimes

LOOKS_IN_A_ROW = 5
_LOOK_SECONDS = 2
_HOSTS_A_SECOND = 128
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


def slowness_of(timings: Sequence[HostTimes | None]) -> list[Slowness]:
    """Shares differ, so a rank is only as slow as it is both by the step and by the sample."""
    if not (known := [timing for timing in timings if timing]):
        return []
    usual = _usual(known)
    by_sample = statistics.median_low(timing.usual_by_sample for timing in known)
    found = []
    for rank, own in (item for timing in known for item in timing.slowest.items()):
        expected = max(usual.total, by_sample * own.samples, 1e-9)
        part = max(own.seconds, key=lambda part: own.seconds[part] - usual.seconds[part])
        found.append(Slowness(rank, own.total / expected, own.total - expected, part))
    return sorted(found, key=lambda slowness: -slowness.ratio)


def _usual(timings: Sequence[HostTimes]) -> RankTimes:
    """The median of the hosts' medians."""
    medians = sorted((timing.usual for timing in timings), key=lambda own: own.total)
    return medians[(len(medians) - 1) // 2]


class StragglerMonitor:
    def __init__(
        self,
        ask: Callable[[float], Future[list[HostTimes | None]]],
        limit: float | None,
        hosts: int = 1,
    ) -> None:
        self._ask, self._limit = ask, limit
        self._asked: Future[list[HostTimes | None]] | None = None
        self._asked_at = time.monotonic()
        self._period = max(_LOOK_SECONDS, hosts / _HOSTS_A_SECOND)
        self._suspect_seconds = math.inf
        self._streaks: Counter[int] = Counter()
        self._named: set[int] = set()

    def look(self) -> list[Slowness]:
        """Now and then, the slowness of the ranks that stand out, the slowest first."""
        if self._asked and self._asked.done():
            asked, self._asked = self._asked, None
            if timings := [timing for timing in asked.get() if timing]:
                self._suspect_seconds = (self._limit or math.inf) * _usual(timings).total
            return slowness_of(timings)
        if not self._asked and time.monotonic() - self._asked_at > self._period:
            self._asked, self._asked_at = self._ask(self._suspect_seconds), time.monotonic()
        return []

    def judge(self, ranks: Sequence[Slowness]) -> Slowness | None:
        """A rank that has now been too slow for long enough. Each is named once."""
        limit = self._limit or math.inf
        slow = [own for own in ranks if own.ratio > limit and own.excess > _LEAST_EXCESS_SECONDS]
        self._streaks = Counter({own.rank: self._streaks[own.rank] + 1 for own in slow})
        due = [own for own in slow if self._streaks[own.rank] >= LOOKS_IN_A_ROW]
        news = next((own for own in due if own.rank not in self._named), None)
        self._named.update(own.rank for own in due)
        return news
