"""Finds what is slower than its peers. The caller does the measuring, and a failure measures 0.

Other work on a machine can make any one measurement slow, and none fast. So a suspect is measured
again, beside a peer, and is cleared by its best result.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

K = TypeVar("K", bound=Hashable)
Group: TypeAlias = tuple[str, ...]
MeasureGroups: TypeAlias = Callable[[Sequence[Group]], Sequence[float]]
"""Measures the speeds of several disjoint groups of nodes at the same time."""

_RETRIES = 2


@dataclass(frozen=True)
class Shortfall:
    """A speed that is too low, and the usual speed that it was compared with."""

    speed: float
    usual: float


def usual_speed(speeds: Iterable[float]) -> float:
    """Return the upper quartile, since among a few nodes a bad one is in most of the pairs."""
    ordered = sorted(speed for speed in speeds if speed)
    return ordered[3 * len(ordered) // 4] if ordered else 0.0


def slow_ones(
    speeds: Mapping[K, float], measure: Callable[[list[K]], Mapping[K, float]], share: float
) -> dict[K, Shortfall]:
    """Return the keys that stay below `share` of the usual speed when they are measured again."""
    usual = usual_speed(speeds.values())
    best = {key: speed for key, speed in speeds.items() if speed < share * usual}
    control = next((key for key, speed in speeds.items() if speed == usual), None)
    for _ in range(_RETRIES):
        if not best or control is None:
            break
        again = measure([*best, control])
        usual = min(usual, again[control] or usual)
        best = {key: max(speed, again[key]) for key, speed in best.items()}
        best = {key: speed for key, speed in best.items() if speed < share * usual}
    return {key: Shortfall(speed, usual) for key, speed in best.items()}


def neighbour_speeds(nodes: Sequence[str], measure: MeasureGroups) -> dict[Group, float]:
    """Measure each node with the next in a ring, in at most three rounds for any number."""
    ring = [*zip(nodes, [*nodes[1:], nodes[0]], strict=True)]
    ring = ring[:1] if len(nodes) == 2 else ring
    last = ring[len(ring) - len(ring) % 2 :]
    even = ring[: len(ring) - len(last)]
    speeds: dict[Group, float] = {}
    for pairs in filter(None, (even[::2], even[1::2], last)):
        speeds |= zip(pairs, measure(pairs), strict=True)
    return speeds


def slow_nodes(
    pairs: Mapping[Group, float], measure: MeasureGroups, share: float
) -> dict[str, Shortfall]:
    """Return the nodes that are slow with their neighbours and with both nodes of a good pair."""
    usual = usual_speed(pairs.values())
    if not usual:
        return {}
    cleared = {node for pair, speed in pairs.items() if speed >= share * usual for node in pair}
    good = next(pair for pair, speed in pairs.items() if speed == usual)
    found = {}
    for node in sorted({node for pair in pairs for node in pair} - cleared):
        best, control = 0.0, usual
        for partner in good:
            best = max(best, *measure([(node, partner)]))
            control = min(control, measure([good])[0] or control)
            if best >= share * control:
                break
        else:
            found[node] = Shortfall(best, control)
    return found


def bisect(group: Group, is_bad: Callable[[Group], bool]) -> Group:
    """Halve a bad group for as long as one half is bad by itself."""
    while len(group) >= 4:
        halves = group[: len(group) // 2], group[len(group) // 2 :]
        if not (bad := next(filter(is_bad, halves), None)):
            break
        group = bad
    return group
