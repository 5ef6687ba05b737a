"""Computes and caches a CRC-32 for each block of a data file, so that every read can be checked.

A file is read in full once. Its checksums are then reused for as long as its size, inode and times
stay the same. They come from the run's last launch or, for large files, from a cache in the user's
home. Timestamps only decide whether to read a file again; workers verify every block they read.
"""

import contextlib
import hashlib
import operator
import os
import struct
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, reduce
from pathlib import Path
from typing import NamedTuple

from monarch_slurm.errors import InputError, NewerFormatError
from monarch_slurm.rundir import replace_file
from monarch_slurm.rundir.user_folders import user_folder

BLOCK_BYTES = 2**16
"""How many bytes each checksum covers. Run directories store tables of these checksums, and runs
and prepared folders recognise their data by digests of the tables. With another block size, their
data would seem to have changed, so that would need a new TABLE_FORMAT."""
TABLE_FORMAT = 1
_TABLE_NAME = b"block-crc32"
TABLE_HEADER = b"%s %d\n" % (_TABLE_NAME, TABLE_FORMAT)
"""The first line of each file that holds tables of checksums."""

_THREADS = 8
_RANGE_BYTES = 4096 * BLOCK_BYTES
"""One thread reads this much of a file, while others read the ranges that follow."""
_SAVE_EVERY_SECONDS = 60.0
_CACHED_FILE_BYTES = 16 * 2**20
_CACHE_BYTES = 2**30
_ANNOUNCED_BYTES = 2**30
# Some file systems keep timestamps in whole seconds, so a quick rewrite may not change them.
_SETTLING_SECONDS = 2.0


@dataclass(frozen=True)
class Checksums:
    """The checksums of one file, or of its first `size` bytes."""

    size: int
    stamp: str
    """The result of `stamp_of`, or "" if the file is so new that a write might not change it."""
    table: bytes
    """The CRC-32 of each block and then that of the whole file, as little-endian 32-bit numbers."""

    @property
    def crc(self) -> int:
        return int.from_bytes(self.table[-4:], "little")

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.size.to_bytes(8, "little") + self.table).hexdigest()[:32]


def require_known_formats(paths: Iterable[Path]) -> None:
    """Refuses files of checksum tables that a later release wrote."""
    for path in paths:
        # A missing table is no error, because the launch writes it again.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            name, _, version = file.readline(64).strip().partition(b" ")
            if name == _TABLE_NAME and version.isdigit() and int(version) > TABLE_FORMAT:
                raise NewerFormatError(path, int(version), TABLE_FORMAT)


def stamp_of(status: os.stat_result) -> str:
    """Returns text that changes with each write, even if the writer restores the mtime."""
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"


def checksums_of(paths: Sequence[str], known: Mapping[str, Checksums] = {}) -> list[Checksums]:
    """Returns each file's checksums. It reads the files that `known` and the cache do not cover."""
    found, unread = {}, {}
    for path in paths:
        status = os.stat(path)
        if path in known and known[path].stamp == stamp_of(status):
            found[path] = known[path]
        elif (cached := _cached(path, status)).size == status.st_size > 0:
            found[path] = cached
        else:
            unread[path] = status.st_size - cached.size
    if (size := sum(unread.values())) >= _ANNOUNCED_BYTES:
        print(f"note: reading {size / 2**30:,.0f} GiB of data for its checksums.", file=sys.stderr)
    found.update(zip(unread, _read_files([*unread]), strict=True))
    if any(found[path].size >= _CACHED_FILE_BYTES for path in unread):
        _trim_cache()
    return [found[path] for path in paths]


def digest_of(path: str) -> str:
    """Returns one file's digest. Unlike `checksums_of`, it does not scan the cache to trim it."""
    return _read_files([path])[0].digest


def joined_crc(files: Iterable[Checksums]) -> int:
    """Returns the CRC-32 that the files would have if they were concatenated."""
    return reduce(lambda crc, file: crc32_combine(crc, file.crc, file.size), files, 0)


class _File(NamedTuple):
    """A file's status and cached checksums, from before any of its ranges was read."""

    path: str
    status: os.stat_result
    stamp: str
    cached: Checksums
    unread_offsets: range


def _read_files(paths: list[str]) -> list[Checksums]:
    """Returns each file's checksums. One thread pool reads all the ranges that are not cached."""
    stop = threading.Event()
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            files = [*pool.map(_examine, paths)]
            ranges = ((f.path, f.status, stop, at) for f in files for at in f.unread_offsets)
            results = pool.map(lambda arguments: _read(*arguments), ranges)
            return [_join_ranges(file, results) for file in files]
        finally:
            stop.set()  # Otherwise Ctrl-C would wait for whole ranges.
            pool.shutdown(cancel_futures=True)


def _examine(path: str) -> _File:
    with open(path, "rb") as file:  # On NFS, only opening a file makes its status current.
        status = os.fstat(file.fileno())
    is_settled = time.time() - status.st_ctime >= _SETTLING_SECONDS
    stamp, cached = stamp_of(status) if is_settled else "", _cached(path, status)
    return _File(path, status, stamp, cached, range(cached.size, status.st_size, _RANGE_BYTES))


def _read(path: str, before: os.stat_result, stop: threading.Event, offset: int) -> Checksums:
    """Returns the checksums of the range at `offset`, as if it were a file of its own."""
    wanted = min(_RANGE_BYTES, before.st_size - offset)
    crcs, crc, size, append = [], 0, 0, _block_combiner()
    with open(path, "rb", buffering=16 * BLOCK_BYTES) as file:
        file.seek(offset)
        while size < wanted and (block := file.read(BLOCK_BYTES)):
            if stop.is_set():
                raise InterruptedError
            crcs.append(zlib.crc32(block))
            crc = append(crc, crcs[-1]) if len(block) == BLOCK_BYTES else zlib.crc32(block, crc)
            size += len(block)
        after = os.fstat(file.fileno())
    version = operator.attrgetter("st_ino", "st_size", "st_mtime_ns")
    if size != wanted or version(after) != version(before):
        raise InputError(f"{path} changed while it was read. Wait until it is written in full.")
    return Checksums(size, "", struct.pack(f"<{len(crcs) + 1}I", *crcs, crc))


def _join_ranges(file: _File, results: Iterator[Checksums]) -> Checksums:
    """Joins the checksums of a file's ranges, and caches progress in case of an interruption."""
    size, crc, blocks = file.cached.size, file.cached.crc, bytearray(file.cached.table[:-4])
    checksums, saved_at = replace(file.cached, stamp=file.stamp), time.monotonic()
    for _ in file.unread_offsets:
        piece = next(results)
        size, crc = size + piece.size, crc32_combine(crc, piece.crc, piece.size)
        blocks += piece.table[:-4]
        if size == file.status.st_size or time.monotonic() - saved_at >= _SAVE_EVERY_SECONDS:
            checksums = Checksums(size, file.stamp, bytes(blocks) + crc.to_bytes(4, "little"))
            if file.stamp and file.status.st_size >= _CACHED_FILE_BYTES:
                _save(file.path, checksums)
            saved_at = time.monotonic()
    return checksums


def cache_folder() -> Path:
    """Returns the folder in which the checksums of large files are cached for all runs."""
    return user_folder("CACHE") / "checksums"


def _cache_entry(path: str) -> Path:
    return cache_folder() / hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]


def _save(path: str, checksums: Checksums) -> None:
    with contextlib.suppress(OSError):  # A full or read-only home only costs another reading.
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        header = f"{checksums.stamp}\n{checksums.size}\n{checksums.digest}\n".encode()
        replace_file(_cache_entry(path), TABLE_HEADER + header + checksums.table, durable=False)


def _cached(path: str, status: os.stat_result) -> Checksums:
    """Returns the checksums of as much of the file as the cache covers, which may be nothing."""
    if status.st_size >= _CACHED_FILE_BYTES:
        with contextlib.suppress(OSError, ValueError):
            header, stamp, size, digest, table = _cache_entry(path).read_bytes().split(b"\n", 4)
            cached = Checksums(int(size), stamp.decode(), table)
            is_current = header + b"\n" == TABLE_HEADER and cached.stamp == stamp_of(status)
            is_intact = 0 < cached.size <= status.st_size and cached.digest == digest.decode()
            if is_current and is_intact:
                return cached
    return Checksums(0, "", bytes(4))


def _trim_cache() -> None:
    """Removes the oldest entries until the cache fits its limit."""
    with contextlib.suppress(OSError):
        room = _CACHE_BYTES
        for entry in sorted(os.scandir(cache_folder()), key=lambda each: -each.stat().st_mtime):
            if (room := room - entry.stat().st_size) < 0:
                os.unlink(entry)


def crc32_combine(first_crc: int, second_crc: int, second_size: int) -> int:
    """Computes the CRC-32 of two concatenated pieces from their CRCs, like Python 3.15's zlib."""
    crc, power = first_crc, 1 << 23  # This is x to the 8th, which shifts by one byte.
    while crc and second_size:
        crc = _multiply(crc, power) if second_size & 1 else crc
        power, second_size = _multiply(power, power), second_size >> 1
    return crc ^ second_crc


@cache
def _block_combiner() -> Callable[[int, int], int]:
    """Returns `crc32_combine` for a whole block, made fast by a table for each byte of a CRC."""
    factor = crc32_combine(1 << 31, 0, BLOCK_BYTES)
    a, b, c, d = ([_multiply(byte << at, factor) for byte in range(256)] for at in (0, 8, 16, 24))
    return lambda x, y: a[x & 255] ^ b[x >> 8 & 255] ^ c[x >> 16 & 255] ^ d[x >> 24] ^ y


def _multiply(left: int, right: int) -> int:
    """Multiplies modulo CRC-32's polynomial, in its bit order: the top bit is the constant term."""
    product = 0
    for bit in reversed(range(32)):
        product ^= right if left >> bit & 1 else 0
        right = (right >> 1) ^ (0xEDB88320 if right & 1 else 0)
    return product
