"""Flat arrays that stay on disk.

They are read with `pread`, not mapped: a file that shrinks or a storage server that fails then
raises an error with a name in it, where a map would kill the worker with SIGBUS.
"""

import bisect
import os
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from io import FileIO
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Opener: TypeAlias = Callable[[str], FileIO]

_OPEN_FILES = 256


def recent_files() -> Opener:
    """Opens files, and keeps only the most recently used of them open."""
    return lru_cache(_OPEN_FILES)(FileIO)


class FileArray:
    def __init__(self, opener: Opener, path: str, dtype: str, length: int, offset: int = 0) -> None:
        self._open = opener
        self._path = path
        self._dtype = np.dtype(dtype)
        self._length = length
        self._offset = offset

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def read(self, start: int, end: int) -> Array:
        width = self._dtype.itemsize
        wanted, offset = (end - start) * width, self._offset + start * width
        content = b""
        while len(content) < wanted:
            more = os.pread(
                self._open(self._path).fileno(), wanted - len(content), offset + len(content)
            )
            if not more:
                raise OSError(f"{self._path} has shrunk since the run began")
            content += more
        return np.frombuffer(content, self._dtype)

    def places_of(self, least: int, below: int) -> tuple[int, int]:
        """In a sorted array, where the values from `least` up to `below` start and end."""
        start = bisect.bisect_left(self, least)
        return start, bisect.bisect_left(self, below, start)


def overlaps(bounds: Sequence[int], start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The index, start and end of each piece that a stretch covers, of those joined at `bounds`."""
    while start < end:
        index = bisect.bisect_right(bounds, start) - 1
        stop = min(end, bounds[index + 1])
        yield index, start - bounds[index], stop - bounds[index]
        start = stop
