"""Which of a job's nodes train, in which order, and which are spares."""

from dataclasses import dataclass, replace

STRIKES = 3
"""The number of deaths and hangs on one node after which a spare takes its place."""


@dataclass(frozen=True)
class NodePool:
    """The nodes of a job, which are known by their number in it."""

    nodes: int = 1
    wanted: int = 1
    members: tuple[int, ...] = (0,)
    """The nodes that train, in rank order."""
    lost: frozenset[int] = frozenset()
    unfit: frozenset[int] = frozenset()
    """The nodes that are not used again in this job, even if they answer."""
    degraded: frozenset[int] = frozenset()
    """The nodes that may finish the current generation, but are left out of later ones."""
    strikes: tuple[int, ...] = ()
    switches: tuple[tuple[str, ...], ...] = ()
    """For each node, the switches above it from the top. Empty if they are not known."""

    def with_lost(self, node: int, for_good: bool) -> "NodePool":
        unfit = self.unfit | {node} if for_good else self.unfit
        return replace(self, lost=self.lost | {node}, unfit=unfit)

    def with_ailing(self, node: int) -> "NodePool":
        return replace(self, degraded=self.degraded | {node})

    def with_strikes(self, node: int, count: int = 1) -> "NodePool":
        return replace(self, strikes=(*self.strikes, *[node] * count)[-100:])

    def ordered_by(self, paths: list[list[str]]) -> "NodePool":
        """Give the nodes under one switch neighbouring ranks. Node 0 stays first."""
        switches = tuple(map(tuple, paths))
        lowest: dict[tuple[str, ...], int] = {}
        places = [
            [lowest.setdefault(path[: depth + 1], node) for depth in range(len(path))]
            for node, path in enumerate(switches)
        ]
        order = sorted(range(self.nodes), key=places.__getitem__)
        return replace(self, switches=switches, members=tuple(order[: self.wanted]))

    def with_replacements(self) -> "NodePool":
        """Give each bad member's position to a spare, so that no other rank moves."""
        out, strikes = self.lost | self.unfit | self.degraded, self.strikes.count
        spares = set(range(self.nodes)) - out - set(self.members)

        def best_for(node: int) -> int:
            return min(spares, key=lambda n: (strikes(n), -self._shared_switches(n, node), n))

        def take_for(node: int) -> int:
            spares.remove(best := best_for(node))
            return best

        replaced = [take_for(node) if node in out and spares else node for node in self.members]
        members = [node for node in replaced if node not in out]
        while spares and len(members) < self.wanted:
            members.append(take_for(members[-1] if members else 0))
        for index, node in enumerate(members):
            if spares and strikes(node) and strikes(node) >= strikes(best_for(node)) + STRIKES:
                members[index] = take_for(node)
        return replace(self, members=tuple(members))

    def _shared_switches(self, one: int, other: int) -> int:
        pairs = zip(self.switches[one], self.switches[other], strict=False) if self.switches else ()
        return sum(ours == theirs for ours, theirs in pairs)
