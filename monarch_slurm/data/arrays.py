"""Flat arrays that stay on disk.

They are read with `pread`, not mapped: a file that shrinks or a storage server that fails then
raises an error with a name in it, where a map would kill the worker with SIGBUS.
"""

import bisect
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from io import FileIO
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monarch_slurm.data.checksums import BLOCK_BYTES
from monarch_slurm.errors import InputError

Array: TypeAlias = NDArray[Any]

_OPEN_FILES = 256
_CACHED_BLOCKS = 256


class ChecksumLocation(NamedTuple):
    """A file's size, and where its checksums are stored."""

    size: int
    table: str
    offset: int


class CheckedReader:
    """Reads files, checks those in `expected`, and keeps only the most recently used ones open."""

    def __init__(self) -> None:
        self.expected: dict[str, ChecksumLocation] = {}
        self._open = lru_cache(_OPEN_FILES)(FileIO)
        # A binary search returns to the same blocks.
        self._block = lru_cache(_CACHED_BLOCKS)(partial(_checked_block, self._open))

    def read(self, path: str, offset: int, size: int) -> bytes:
        if not (expected := self.expected.get(path)):
            return _read(self._open(path), offset, size)
        if offset + size > expected.size:
            raise changed_error(path)
        first, skipped = divmod(offset, BLOCK_BYTES)
        numbers = range(first, (offset + size - 1) // BLOCK_BYTES + 1)
        return b"".join(self._block(path, expected, n) for n in numbers)[skipped : skipped + size]


def _checked_block(
    open_file: Callable[[str], FileIO], path: str, expected: ChecksumLocation, number: int
) -> bytes:
    start = number * BLOCK_BYTES
    block = _read(open_file(path), start, min(BLOCK_BYTES, expected.size - start))
    crc = _read(open_file(expected.table), expected.offset + 4 * number, 4)
    if zlib.crc32(block) != int.from_bytes(crc, "little"):
        raise changed_error(path)
    return block


def _read(file: FileIO, offset: int, size: int) -> bytes:
    content = b""
    while len(content) < size:
        more = os.pread(file.fileno(), size - len(content), offset + len(content))
        if not more:
            raise OSError(f"{file.name} has shrunk since the run began")
        content += more
    return content


def changed_error(path: str) -> InputError:
    return InputError(
        f"{path} has changed since the run began. Nothing was trained on the new content. "
        "Change it back and resume, or start a new run with another run.dir."
    )


class FileArray:
    def __init__(
        self, opener: CheckedReader, path: str, dtype: str, length: int, offset: int = 0
    ) -> None:
        self._opener = opener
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
        content = self._opener.read(self._path, self._offset + start * width, (end - start) * width)
        return np.frombuffer(content, self._dtype)

    def places_of(self, least: int, below: int) -> tuple[int, int]:
        """In a sorted array, where the values from `least` up to `below` start and end."""
        start = bisect.bisect_left(self, least)
        # The end is usually in the same block, so it is approached in doubling steps. Equal values,
        # as empty documents have, mean that `below - least` is no bound on the distance.
        span = 1
        while start + span < len(self) and self[start + span] < below:
            span *= 2
        return start, bisect.bisect_left(self, below, start, min(start + span, len(self)))


def split_range(bounds: Sequence[int], start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The index, start and end of each piece that a stretch covers, of those joined at `bounds`."""
    while start < end:
        index = bisect.bisect_right(bounds, start) - 1
        stop = min(end, bounds[index + 1])
        yield index, start - bounds[index], stop - bounds[index]
        start = stop
