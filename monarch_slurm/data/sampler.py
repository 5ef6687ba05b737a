"""Defines the data order: the shuffle within a source, and the interleaving of sources.

Both are computed for one sample at a time, so no index grows with the data or with the run.
"""

import bisect
import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

_ROUNDS = 6


def shuffled_index(index: int, count: int, key: str) -> int:
    """Returns where a permutation of `range(count)` sends `index`. It is a Feistel network."""
    bits = max((count - 1).bit_length() + 1, 2) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (stable_hash(f"{key}/{turn}/{right}") & mask)
        index = left << bits | right
        if index < count:
            return index


def stable_hash(text: str) -> int:
    """Returns a 64-bit hash that, unlike `hash`, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def whole_shares(weights: Sequence[float]) -> list[int]:
    """Returns the smallest whole numbers in the proportions of the weights, read as decimals."""
    fractions = [Fraction(str(weight)) for weight in weights]
    scale = math.lcm(*(fraction.denominator for fraction in fractions))
    shares = [int(fraction * scale) for fraction in fractions]
    divisor = math.gcd(*shares)
    return [share // divisor for share in shares]


def interleave(number: int, shares: Sequence[int]) -> tuple[int, int]:
    """Returns the source of a mixture's sample `number`, and the sample's index in that source.

    The sources are halved repeatedly, and at each level the halves alternate by their total shares.
    """
    first, end = 0, len(shares)
    while end - first > 1:
        middle = (first + end) // 2
        halves = shares[first:middle], shares[middle:end]
        before = _first_half(number, *halves)
        if _first_half(number + 1, *halves) > before:
            number, end = before, middle
        else:
            number, first = number - before, middle
    return first, number


def samples_per_source(count: int, shares: Sequence[int]) -> list[int]:
    """Returns how many of a mixture's first `count` samples come from each source."""
    if len(shares) == 1:
        return [count]
    left, right = shares[: len(shares) // 2], shares[len(shares) // 2 :]
    taken = _first_half(count, left, right)
    return samples_per_source(taken, left) + samples_per_source(count - taken, right)


def _first_half(count: int, left: Sequence[int], right: Sequence[int]) -> int:
    """Returns how many of the first `count` samples come from the sources in `left`."""
    total = sum(left) + sum(right)
    return (count * sum(left) + total // 2) // total


class MixtureSampler:
    """Assigns a run's samples to its sources, through every change of the mixture.

    Each source keeps its own position, and continues from it even after a phase that omits it.
    """

    def __init__(self, mixtures: Sequence[tuple[int, Sequence[int]]]) -> None:
        """Takes each mixture's first sample and its sources' shares, in order from sample 0."""
        self._starts = [start for start, _ in mixtures]
        self._mixtures: list[tuple[list[int], list[int], Counter[int]]] = []
        turns: Counter[int] = Counter()
        for (start, shares), end in zip(mixtures, [*self._starts[1:], None], strict=True):
            sources = [source for source, share in enumerate(shares) if share]
            in_use = [shares[source] for source in sources]
            self._mixtures.append((sources, in_use, turns.copy()))
            if end is not None:
                taken = samples_per_source(end - start, in_use)
                turns.update(dict(zip(sources, taken, strict=True)))

    def taken_before(self, number: int) -> Counter[int]:
        """Returns how many of the samples before this one come from each source."""
        index = bisect.bisect_right(self._starts, number) - 1
        sources, shares, earlier = self._mixtures[index]
        taken = samples_per_source(number - self._starts[index], shares)
        return earlier + Counter(dict(zip(sources, taken, strict=True)))

    def locate(self, number: int) -> tuple[int, int]:
        """Returns the source of sample `number`, and the sample's index in that source."""
        index = bisect.bisect_right(self._starts, number) - 1
        sources, shares, earlier = self._mixtures[index]
        place, turn = interleave(number - self._starts[index], shares)
        return sources[place], earlier[sources[place]] + turn
