"""Finds the files that a pattern names, tells their kinds apart, and recognises them again."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator

from monarch_slurm.errors import InputError

# A file beyond 16 MiB is recognised by its size and by this many blocks, spread evenly over it.
_BLOCKS = 64
_BLOCK_BYTES = 256 * 1024

_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "xz": rb"\xfd7zXZ\0",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "Parquet": rb"PAR1\x15",
    "zip": rb"PK\x03\x04",
    "Arrow": rb"ARROW1\0|\xff\xff\xff\xff",
}
_JSON_LINES = re.compile(r"\.(jsonl|ndjson|json)(\.(gz|gzip|zst|zstd|xz|bz2))?$", re.IGNORECASE)


def matches(pattern: str) -> list[str]:
    """The files and folders that an absolute path or glob names, sorted."""
    # The folders that exist are names, even where they hold a character such as `[`.
    folder = pattern
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    return sorted(glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True))


def require_files(pattern: str, found: list[str]) -> None:
    if not found and os.path.isdir(pattern):
        raise InputError(f"{pattern} is a directory. Name its files: {pattern}/*.txt.")
    if not found and os.path.exists(pattern):
        raise InputError(f"{pattern} is not a regular file. Save its content to one first.")
    if not found:
        fix = "Write a list as [a.txt, b.txt]." if "," in pattern else "Check the path."
        raise InputError(f"no file matches {pattern}. {fix}")
    if not any(os.path.isdir(path) or os.path.getsize(path) for path in found):
        raise InputError(f"{pattern} is empty. Fill it, or take it off the list.")


def packing_of(path: str) -> str | None:
    """The name of the file's binary format, or None for what may be text."""
    with open(path, "rb") as file:
        head = file.read(16)
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def is_json_lines(path: str) -> bool:
    return bool(_JSON_LINES.search(path))


def excerpts(path: str) -> Iterator[bytes]:
    """What a file is recognised by, in a time that does not grow with it."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        yield size.to_bytes(8, "little")
        for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            yield os.pread(file.fileno(), _BLOCK_BYTES, offset)


@contextlib.contextmanager
def blaming(key: str) -> Iterator[None]:
    """Refusals, and files that cannot be used, are reported under this key or option."""
    try:
        yield
    except OSError as error:
        cause = f"cannot use {error.filename}: {error.strerror}" if error.filename else error
        raise InputError(f"{key}: {cause}.") from None
    except InputError as error:
        if type(error) is not InputError:
            raise
        raise InputError(f"{key}: {error}") from None
