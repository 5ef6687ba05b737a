"""Files that end in a table with the SHA-256 of each block of their content.

So any part of such a file can be verified as it is read, and several threads can hash it. The
SHA-256 of the table stands for the whole file. Agents import this module, so it imports no torch.
"""

import bisect
import errno
import hashlib
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from monarch_slurm.errors import CheckpointError

T = TypeVar("T")

THREADS = 4
"""How many threads of one process write, read or hash a checkpoint."""
_DIGEST_BYTES = 32
_SMALLEST_BLOCK, _LARGEST_BLOCK = 2**12, 2**22
_SPAN_BYTES = 2**23
"""The most that one system call reads or writes. It is a multiple of every block size."""
_RETRY_SECONDS = (0.1, 2, 20)


class DamagedFileError(CheckpointError):
    """A file of a checkpoint is not as it was written. The arguments are its name and problem."""

    def __str__(self) -> str:
        return " ".join(self.args)


class BlockChecksum(NamedTuple):
    """What a reader must know of a file to verify it."""

    file_bytes: int
    block_bytes: int
    table_sha256: bytes


def write_blocks(
    descriptor: int, pieces: Sequence[memoryview], threads: ThreadPoolExecutor
) -> BlockChecksum:
    """Write the pieces one after the other, and then the table. The caller syncs the file."""
    starts = [0, *itertools.accumulate(map(len, pieces))]
    size = starts.pop()
    # About a thousand blocks keep both the table and the waste of a partial read small.
    block = min(max(1 << (size >> 10).bit_length(), _SMALLEST_BLOCK), _LARGEST_BLOCK)

    def write_span(start: int) -> bytes:
        end = start + _SPAN_BYTES
        numbers = range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, end))
        parts = [pieces[n][max(start - starts[n], 0) : end - starts[n]] for n in numbers]
        span = parts[0] if len(parts) == 1 else memoryview(b"".join(parts))
        _write_all(descriptor, span, start)
        return _digests(span, block)

    table = b"".join(threads.map(write_span, range(0, size, _SPAN_BYTES)))
    _write_all(descriptor, memoryview(table), size)
    return BlockChecksum(size + len(table), block, hashlib.sha256(table).digest())


class BlockReader:
    """Reads verified parts of one file, and raises DamagedFileError for anything else."""

    def __init__(self, path: Path, checksum: BlockChecksum, table: bytes | None = None) -> None:
        """`table` is that of an earlier reader of this file, which saves reading it again."""
        self._path, self._checksum, self._block = path, checksum, checksum.block_bytes
        blocks = -(-checksum.file_bytes // (self._block + _DIGEST_BYTES))
        self.size = checksum.file_bytes - blocks * _DIGEST_BYTES
        """The length of the content, without the table."""
        self.table = table

    def __enter__(self) -> Self:
        expected = self._checksum.file_bytes
        self._descriptor = self._try(lambda: os.open(self._path, os.O_RDONLY))
        try:
            if (size := self._try(self._path.stat).st_size) != expected:
                raise DamagedFileError(self._path.name, f"has {size} bytes instead of {expected}")
            if self.table is None:
                table = bytes(self._read(self.size, expected))
                self._require(hashlib.sha256(table).digest() == self._checksum.table_sha256)
                self.table = table
        except BaseException:
            os.close(self._descriptor)
            raise
        self._threads = ThreadPoolExecutor(THREADS, "checkpoint reader")
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        os.close(self._descriptor)

    def spans(self, ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, bytearray]]:
        """Yield verified spans, each with its start, that cover these ranges and do not overlap."""
        if len(covering := [*self._covering(ranges)]) == 1:  # not worth starting a thread
            yield covering[0][0], self._read_verified(*covering[0])
            return
        ahead: deque[tuple[int, Future[bytearray]]] = deque()
        for start, end in covering:
            ahead.append((start, self._threads.submit(self._read_verified, start, end)))
            if len(ahead) > THREADS:
                yield ahead[0][0], ahead.popleft()[1].result()
        while ahead:
            yield ahead[0][0], ahead.popleft()[1].result()

    def _covering(self, ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        joined: list[list[int]] = []
        for start, end in sorted(ranges):
            self._require(end <= self.size)
            start, end = start - start % self._block, min(end + -end % self._block, self.size)
            if joined and start <= joined[-1][1]:
                joined[-1][1] = max(joined[-1][1], end)
            else:
                joined.append([start, end])
        for start, end in joined:
            yield from ((at, min(at + _SPAN_BYTES, end)) for at in range(start, end, _SPAN_BYTES))

    def _read_verified(self, start: int, end: int) -> bytearray:
        assert self.table is not None
        span = self._read(start, end)
        digests = _digests(memoryview(span), self._block)
        self._require(self.table.startswith(digests, start // self._block * _DIGEST_BYTES))
        return span

    def _read(self, start: int, end: int) -> bytearray:
        content = bytearray(end - start)

        def read_anew() -> None:
            with self._path.open("rb", buffering=0) as file:
                _read_all(file.fileno(), memoryview(content), start)

        try:
            _read_all(self._descriptor, memoryview(content), start)
        except OSError:  # a handle that has gone stale stays so
            self._try(read_anew)
        return content

    def _try(self, read: Callable[[], T]) -> T:
        return read_or_blame(self._path.name, read)

    def _require(self, is_as_written: bool) -> None:
        if not is_as_written:
            raise DamagedFileError(self._path.name, "does not match its checksum")


def read_or_blame(name: str, read: Callable[[], T]) -> T:
    """Read from the file of this name, with retries. An error that lasts counts as damage."""
    try:
        return with_retries(read)
    except OSError as error:
        raise DamagedFileError(name, f"cannot be read: {error.strerror}") from None


def with_retries(read: Callable[[], T]) -> T:
    """Retry a read after a network file system's transient errors, which are not damage."""
    for pause in _RETRY_SECONDS:
        try:
            return read()
        except OSError as error:
            if error.errno not in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ESHUTDOWN):
                raise
        time.sleep(pause)
    return read()


def _digests(span: memoryview, block: int) -> bytes:
    starts = range(0, len(span), block)
    return b"".join(hashlib.sha256(span[at : at + block]).digest() for at in starts)


def _write_all(descriptor: int, content: memoryview, start: int) -> None:
    done = 0
    while done < len(content):
        done += os.pwrite(descriptor, content[done:], start + done)


def _read_all(descriptor: int, content: memoryview, start: int) -> None:
    """If the file ends early, the rest stays as it was, and fails its checksum."""
    done = 0
    while done < len(content) and (count := os.preadv(descriptor, [content[done:]], start + done)):
        done += count
