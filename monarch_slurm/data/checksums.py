"""Checksums of data files: one for each block, so that every read can be checked.

A file is read in full once. Its checksums are then used again for as long as its size, inode and
times stay the same. They come from the run's last launch or, for large files, from a cache in the
user's home. Those times only save the reading: what a worker reads is always checked.
"""

import contextlib
import hashlib
import os
import sys
import threading
import time
import zlib
from array import array
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from monarch_slurm.errors import InputError
from monarch_slurm.rundir import replace_file

BLOCK_BYTES = 2**16
"""Run directories depend on this."""

_THREADS = 8
_CACHED_FILE_BYTES = 16 * 2**20
_CACHE_BYTES = 2**30
_ANNOUNCED_BYTES = 2**30
# Some file systems keep times in whole seconds, so a second write may leave them as they are.
_SETTLING_SECONDS = 2.0


@dataclass(frozen=True)
class Checksums:
    size: int
    stamp: str
    """What `stamp_of` said of the file, or nothing if a later write might not change that."""
    table: bytes
    """The CRC-32 of the file up to each multiple of BLOCK_BYTES from 0, and up to its end."""

    @property
    def crc(self) -> int:
        return int.from_bytes(self.table[-4:], "little")

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.size.to_bytes(8, "little") + self.table).hexdigest()[:32]


def table_bytes(size: int) -> int:
    return 4 * (1 + -(-size // BLOCK_BYTES))


def stamp_of(status: os.stat_result) -> str:
    """Changes with each write, even if the writer restores the modification time."""
    return f"{status.st_size} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"


def checksums_of(paths: Sequence[str], known: Mapping[str, Checksums] = {}) -> list[Checksums]:
    """Reads the files for which neither `known` nor the cache has current checksums."""
    found, unread = {}, {}
    for path in paths:
        status = os.stat(path)
        if path in known and known[path].stamp == stamp_of(status):
            found[path] = known[path]
        elif cached := _cached(path, status):
            found[path] = cached
        else:
            unread[path] = status.st_size
    if (size := sum(unread.values())) >= _ANNOUNCED_BYTES:
        print(f"note: reading {size / 2**30:,.0f} GiB of data for its checksums.", file=sys.stderr)
    stop = threading.Event()
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            found.update(zip(unread, pool.map(lambda p: _read(p, stop), unread), strict=True))
        finally:
            stop.set()  # or Ctrl-C would wait for whole files
    if any(size >= _CACHED_FILE_BYTES for size in unread.values()):
        _trim_cache()
    return [found[path] for path in paths]


def digest_of(path: str) -> str:
    """For a loop over many files: unlike `checksums_of`, it does not go through the whole cache."""
    return (_cached(path, os.stat(path)) or _read(path, threading.Event())).digest


def joined_crc(files: Iterable[Checksums]) -> int:
    """The CRC-32 of the files in a row. Python's zlib has `crc32_combine` only from 3.15."""
    crc = 0
    for file in files:
        power, count = 1 << 23, file.size  # x to the 8th, which shifts by one byte
        while count:
            crc = _multiply(crc, power) if count & 1 else crc
            power, count = _multiply(power, power), count >> 1
        crc ^= file.crc
    return crc


def _multiply(left: int, right: int) -> int:
    """Multiplies modulo CRC-32's polynomial, in its bit order: the top bit is the constant term."""
    product = 0
    for bit in reversed(range(32)):
        product ^= right if left >> bit & 1 else 0
        right = (right >> 1) ^ (0xEDB88320 if right & 1 else 0)
    return product


def _read(path: str, stop: threading.Event) -> Checksums:
    crcs, size = array("I", [0]), 0
    with open(path, "rb", buffering=16 * BLOCK_BYTES) as file:
        before = os.fstat(file.fileno())
        is_settled = time.time() - before.st_ctime >= _SETTLING_SECONDS
        while block := file.read(BLOCK_BYTES):
            if stop.is_set():
                raise InterruptedError
            crcs.append(zlib.crc32(block, crcs[-1]))
            size += len(block)
        after = os.fstat(file.fileno())
    if (size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise InputError(f"{path} changed while it was read. Wait until it is written in full.")
    checksums = Checksums(size, stamp_of(before) if is_settled else "", crcs.tobytes())
    if is_settled and size >= _CACHED_FILE_BYTES:
        with contextlib.suppress(OSError):  # a full or read-only home only costs another reading
            cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            header = f"{checksums.stamp}\n{checksums.digest}\n".encode()
            replace_file(_cache_entry(path), header + checksums.table, durable=False)
    return checksums


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home, "monarch-slurm", "checksums")


def _cache_entry(path: str) -> Path:
    return cache_folder() / hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]


def _cached(path: str, status: os.stat_result) -> Checksums | None:
    if status.st_size < _CACHED_FILE_BYTES:
        return None
    try:
        stamp, digest, table = _cache_entry(path).read_bytes().split(b"\n", 2)
    except (OSError, ValueError):
        return None
    cached = Checksums(status.st_size, stamp_of(status), table)
    return cached if (stamp, digest) == (cached.stamp.encode(), cached.digest.encode()) else None


def _trim_cache() -> None:
    """Removes the oldest entries."""
    with contextlib.suppress(OSError):
        room = _CACHE_BYTES
        for entry in sorted(os.scandir(cache_folder()), key=lambda each: -each.stat().st_mtime):
            if (room := room - entry.stat().st_size) < 0:
                os.unlink(entry)
