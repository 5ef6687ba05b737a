"""Times the devices and the links between them, and names those that fail or lag.

Other work on a machine can make any one measurement slow, but never fast. So a suspect is measured
again, beside a peer, and is cleared by its best result. A failure counts as a speed of 0.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from monarch_slurm.doctor.findings import EXCLUDE, Finding, broken, ok, warning
from monarch_slurm.doctor.probes import Group, ProbeWorkers

K = TypeVar("K", bound=Hashable)
MeasureGroups: TypeAlias = Callable[[Sequence[Group]], Sequence[float]]
"""Measures the speeds of several disjoint groups of nodes at the same time."""

_RETRIES = 2
# Below these shares of the usual speed, a device or a link is slow. CPUs are often shared.
_MULTIPLY_SHARE = {"cuda": 0.7, "cpu": 0.3}
_LINK_SHARE = {"cuda": 0.5, "cpu": 0.2}
_SHARE_OF_PEAK = 0.2
_NETWORK = "Check cluster.interface and cluster.presets; the workers' logs have the details."


def check_devices(workers: ProbeWorkers, nodes: Sequence[str]) -> Iterator[Finding]:
    """Name the devices whose matrix multiply is wrong or slow."""
    what = "GPU" if workers.kind == "cuda" else "worker"
    results = workers.multiply(list(itertools.product(nodes, range(workers.per_node))))
    problems = {device: result.problem for device, result in results.items() if result.problem}

    def measure_again(devices: Sequence[tuple[str, int]]) -> dict[tuple[str, int], float]:
        again = workers.multiply(devices)
        problems.update((device, one.problem) for device, one in again.items() if one.problem)
        return {device: result.flops for device, result in again.items()}

    speeds = {device: result.flops for device, result in results.items() if not result.problem}
    slow = slow_ones(speeds, measure_again, _MULTIPLY_SHARE[workers.kind])
    for (node, index), problem in problems.items():
        yield broken("multiply", f"{what} {index}: {problem}", EXCLUDE, node)
        speeds.pop((node, index), None)
        slow.pop((node, index), None)
    for (node, index), lag in slow.items():
        text = f"{what} {index} is slow: {_flops(lag.speed)}, and others {_flops(lag.usual)}"
        yield broken("multiply", text, f"It may be hot, or in use. {EXCLUDE}", node)
    if not (sound := [speed for device, speed in speeds.items() if device not in slow]):
        return
    spread = f"{_flops(min(sound))} to {_flops(max(sound))}"
    yield ok("multiply", f"right on {len(sound)} {what}(s), at {spread}")
    peak = min((result.peak_flops for result in results.values() if result.peak_flops), default=0)
    if max(sound) < _SHARE_OF_PEAK * peak:
        text = f"the fastest GPU reaches {max(sound) / peak:.0%} of its bf16 peak"
        yield warning("multiply", text, "Look for other users, a power cap or an old ROCm.")


def check_within_nodes(workers: ProbeWorkers, nodes: Sequence[str]) -> Iterator[Finding]:
    """Name the nodes in which an all-reduce among their own devices fails or is slow."""

    def measure(some: Sequence[str]) -> dict[str, float]:
        return dict(zip(some, workers.all_reduce([(node,) for node in some]), strict=True))

    speeds = measure(nodes)
    if not any(speeds.values()):
        text = f"it fails within each node: {workers.failures[nodes[0],]}"
        yield broken("all-reduce", text, _NETWORK, *nodes)
        return
    slow = slow_ones(speeds, measure, _LINK_SHARE[workers.kind])
    for node, lag in slow.items():
        text = f"it is slow within the node: {_rate(lag.speed)}, and in others {_rate(lag.usual)}"
        failure = f"it fails within the node: {workers.failures.get((node,))}"
        yield broken("all-reduce", text if lag.speed else failure, EXCLUDE, node)
    yield ok("all-reduce", f"{_rate(usual_speed(speeds.values()))} within a node")


def check_between_nodes(workers: ProbeWorkers, nodes: Sequence[str]) -> Iterator[Finding]:
    """Name the nodes whose network fails or is slow, and then try the others all together."""
    share = _LINK_SHARE[workers.kind]
    pairs = neighbour_speeds(nodes, workers.all_reduce)
    if not (usual := usual_speed(pairs.values())):
        text = f"it fails between any two nodes: {workers.failures[next(iter(pairs))]}"
        yield broken("all-reduce", text, _NETWORK)
        return
    slow = slow_nodes(pairs, workers.all_reduce, share)
    for node, lag in slow.items():
        text = f"its network is slow: {_rate(lag.speed)}, and that of others {_rate(lag.usual)}"
        if not lag.speed:
            reason = [reason for group, reason in workers.failures.items() if node in group][-1]
            text = f"it fails with other nodes: {reason}"
        yield broken("all-reduce", text, EXCLUDE, node)
    hint = ". Naming a slow node takes three or more" if len(nodes) == 2 else ""
    yield ok("all-reduce", f"{_rate(usual)} between two nodes{hint}")
    if len(sound := tuple(node for node in nodes if node not in slow)) > 2:
        yield _check_all_together(workers, sound, usual * share / 2)


def check_sums(workers: ProbeWorkers, sound: Sequence[str]) -> Iterator[Finding]:
    """Report wrong sums that did not recur, and for which no node has been blamed."""
    for group in dict.fromkeys(workers.wrong_sums):
        if set(group) <= set(sound):
            text = f"a sum on {','.join(group)} was wrong, though a later one may have been right"
            fix = "A GPU or a link may corrupt data. Run doctor there again, and tell the site."
            yield broken("all-reduce", text, fix, *(group if len(group) == 1 else ()))


def _check_all_together(workers: ProbeWorkers, nodes: Group, least: float) -> Finding:
    """All-reduce over all nodes, since a faulty switch may not show in any pair of neighbours."""
    speeds: dict[Group, float] = {}

    def is_bad(group: Group) -> bool:
        for _ in range(2):
            speeds[group] = max(speeds.get(group, 0), *workers.all_reduce([group]))
            if speeds[group] >= least:
                return False
        return True

    if not is_bad(nodes):
        return ok("all-reduce", f"{_rate(speeds[nodes])} over {len(nodes)} nodes")
    group = bisect(nodes, is_bad)
    among = f"among {','.join(group)}, though not in pairs or halves of them"
    if not speeds[group]:
        return broken("all-reduce", f"it fails {among}: {workers.failures[group]}", _NETWORK)
    fix = "A switch between them may be busy or faulty. Try slurm.extra.switches=1."
    return warning("all-reduce", f"it falls to {_rate(speeds[group])} {among}", fix)


def _flops(speed: float) -> str:
    return f"{speed / 1e12:.1f} TFLOP/s" if speed >= 1e12 else f"{speed / 1e9:.1f} GFLOP/s"


def _rate(speed: float) -> str:
    return f"{speed / 1e9:.1f} GB/s" if speed >= 1e9 else f"{speed / 1e6:.1f} MB/s"


@dataclass(frozen=True)
class Shortfall:
    """A speed that is too low, and the usual speed that it was compared with."""

    speed: float
    usual: float


def usual_speed(speeds: Iterable[float]) -> float:
    """Return the upper quartile. With few nodes, one bad node slows most pairs, and the median."""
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
    """Measure each node with the next one in a ring, in at most three rounds of disjoint pairs."""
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
    if not (usual := usual_speed(pairs.values())):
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
