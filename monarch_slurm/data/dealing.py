"""Deals a run's samples among its sources, through all changes of the mixture."""

import bisect
from collections.abc import Sequence

from monarch_slurm.data.shuffle import interleave, samples_per_source


class MixtureSampler:
    """Each source counts its own turns, so it goes on from where it stood, also after a pause."""

    def __init__(self, mixtures: Sequence[tuple[int, Sequence[int]]]) -> None:
        """In order: each mixture's first sample, from 0 on, and each source's share in it."""
        self._starts = [start for start, _ in mixtures]
        self._mixtures: list[tuple[list[int], list[int], dict[int, int]]] = []
        turns: dict[int, int] = {}
        for (start, shares), end in zip(mixtures, [*self._starts[1:], None], strict=True):
            sources = [source for source, share in enumerate(shares) if share]
            in_use = [shares[source] for source in sources]
            self._mixtures.append((sources, in_use, dict(turns)))
            if end is not None:
                for source, taken in zip(
                    sources, samples_per_source(end - start, in_use), strict=True
                ):
                    turns[source] = turns.get(source, 0) + taken

    def deal(self, number: int) -> tuple[int, int]:
        """The source of sample `number`, and how many turns it has had before."""
        index = bisect.bisect_right(self._starts, number) - 1
        sources, shares, earlier = self._mixtures[index]
        place, turn = interleave(number - self._starts[index], shares)
        return sources[place], earlier.get(sources[place], 0) + turn
