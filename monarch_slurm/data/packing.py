"""Decides which conversations share a sample under `data.pack`, and stores and reads that table.

The table is made once, at launch. It holds the place at which each sample's list starts, closed by
the end of the last one, and then those lists of conversation numbers.
"""

import bisect
from collections import deque

import numpy as np

from monarch_slurm.data.token_files import Array, CheckedReader, FileArray

MAX_CONVERSATIONS = 2**32 - 1
_DTYPE = np.dtype("<u4")


def best_fit_decreasing(lengths: Array, capacity: int) -> Array:
    """Returns the bin of each item, where bins are numbered from 0. No length may be 0.

    From the longest on, each item goes into the fullest bin that has room for it. Items of equal
    length are placed together, so the Python loop grows with `capacity` and not with the items.
    """
    order = np.argsort(lengths, kind="stable")
    bin_of, bins = np.empty(len(lengths), _DTYPE), _OpenBins(capacity)
    distinct, counts = np.unique(lengths, return_counts=True)
    end = len(lengths)
    for length, count in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        items, end = order[end - count : end], end - count
        while len(items):
            chosen = bins.place(length, len(items))
            bin_of[items[: len(chosen)]] = chosen
            items = items[len(chosen) :]
    return bin_of


class _OpenBins:
    """The bins that still have room, grouped by how much."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._count = 0
        self._by_room: dict[int, deque[Array]] = {}
        self._rooms: list[int] = []  # the keys of `_by_room`, sorted

    def place(self, length: int, count: int) -> Array:
        """Places at least one of `count` equally long items, and returns their bins in order."""
        index = bisect.bisect_left(self._rooms, length)
        room = self._rooms[index] if index < len(self._rooms) else self._capacity
        # A bin that takes one item stays the best fit for the next, until it has no room for that.
        each = min(room // length, count)
        if room == self._capacity:
            bins = np.arange(self._count, self._count + count // each, dtype=_DTYPE)
            self._count += len(bins)
        else:
            bins = self._take(index, count // each)
        self._put(bins, room - each * length)
        return np.repeat(bins, each)

    def _take(self, index: int, most: int) -> Array:
        groups = self._by_room[self._rooms[index]]
        bins = groups.popleft()
        if len(bins) > most:
            groups.appendleft(bins[most:])
        if not groups:
            del self._by_room[self._rooms.pop(index)]
        return bins[:most]

    def _put(self, bins: Array, room: int) -> None:
        if room not in self._by_room:
            bisect.insort(self._rooms, room)
        self._by_room.setdefault(room, deque()).append(bins)


def packing_table(lengths: Array, capacity: int) -> tuple[bytes, int]:
    """Packs conversations of these lengths. Returns the table, and the number of samples in it."""
    sample_of = best_fit_decreasing(lengths, capacity)
    ends = np.bincount(sample_of).cumsum()
    table = [np.zeros(1), ends, np.argsort(sample_of, kind="stable")]
    return np.concatenate(table, dtype=_DTYPE, casting="unsafe").tobytes(), len(ends)


class PackingTable:
    """Reads a stored table, one sample at a time."""

    def __init__(self, reader: CheckedReader, path: str, samples: int, conversations: int) -> None:
        self._starts = FileArray(reader, path, _DTYPE.str, samples + 1)
        offset = _DTYPE.itemsize * (samples + 1)
        self._lists = FileArray(reader, path, _DTYPE.str, conversations, offset)

    def conversations(self, sample: int) -> list[int]:
        """Returns the numbers of the conversations in this sample."""
        start, end = self._starts.read(sample, sample + 2).tolist()
        return [*map(int, self._lists.read(start, end))]
