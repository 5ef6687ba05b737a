"""Gives each local rank a hive, so that as few groups as possible are split."""

from collections import Counter
from collections.abc import Sequence

Group = Sequence[int]

_MOST_STEPS = 5000
"""The search's first answer is a greedy one, and small nodes are exhausted long before this."""


def choose_hives(
    hives: Sequence[int | None], count: int, tensors: Sequence[Group], shards: Sequence[Group]
) -> list[int | None]:
    """For each of `count` slots, given each device's. A whole tensor group outweighs all others."""
    sizes = Counter(hive for hive in hives if hive is not None)
    claims = _Search(sizes, tensors, shards).best
    left = Counter(hives) - Counter(claims.values())
    fillers = (hive for hive, number in left.most_common() for _ in range(number))
    return [claims[slot] if slot in claims else next(fillers) for slot in range(count)]


class _Search:
    """Branch and bound: each group in turn goes whole into a hive that has room, or is split."""

    def __init__(
        self, sizes: Counter[int], tensors: Sequence[Group], shards: Sequence[Group]
    ) -> None:
        self.best: dict[int, int] = {}
        self._groups = [(group, len(shards) + 1) for group in tensors] + [(g, 1) for g in shards]
        width = len(tensors[0]) if tensors else 1
        self._replica_of = {slot: group[0] // width for group in shards for slot in group}
        self._best_worth = self._steps = 0
        self._visit(0, {}, sizes, 0)

    def _visit(self, at: int, claims: dict[int, int], room: Counter[int], worth: int) -> None:
        self._steps += 1
        if worth > self._best_worth:
            self.best, self._best_worth = claims, worth
        within_reach = worth + sum(gain for _, gain in self._groups[at:])
        if within_reach <= self._best_worth or self._steps > _MOST_STEPS:
            return
        group, gain = self._groups[at]
        unclaimed = [slot for slot in group if slot not in claims]
        for hive in self._candidates(group, claims, room):
            if room[hive] >= len(unclaimed):
                left = room - Counter({hive: len(unclaimed)})
                self._visit(at + 1, claims | dict.fromkeys(unclaimed, hive), left, worth + gain)
        self._visit(at + 1, claims, room, worth)

    def _candidates(self, group: Group, claims: dict[int, int], room: Counter[int]) -> list[int]:
        """Its replica's hive first, so that the shard groups can be whole too. Then the largest."""
        if begun := {claims[slot] for slot in group if slot in claims}:
            return list(begun) if len(begun) == 1 else []
        replica = self._replica_of.get(group[0])
        near = {hive for slot, hive in claims.items() if self._replica_of.get(slot) == replica}
        return sorted(room, key=lambda hive: (hive not in near, -room[hive]))
