"""Expands globs, tells when two paths lead to one file, and says which key a bad file came from."""

import contextlib
import glob
import os
from collections.abc import Callable, Hashable, Iterable, Iterator

from monarch_slurm.errors import InputError

_BLOCKS = 64
_BLOCK_BYTES = 256 * 1024


def glob_paths(pattern: str) -> list[str]:
    """Returns the files and folders that an absolute path or glob names, sorted."""
    # The leading part of the pattern that exists is taken literally, even if it contains `[`.
    folder = pattern
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    return sorted(glob.glob(glob.escape(folder) + pattern[len(folder) :], recursive=True))


def require_files(pattern: str, found: list[str]) -> None:
    """Raises InputError, with the likely cause, if the pattern found no file with content."""
    if not found and os.path.isdir(pattern):
        raise InputError(f"{pattern} is a directory. Name its files: {pattern}/*.txt.")
    if not found and os.path.exists(pattern):
        raise InputError(f"{pattern} is not a regular file. Save its content to one first.")
    if not found:
        fix = "Write a list as [a.txt, b.txt]." if "," in pattern else "Check the path."
        raise InputError(f"no file matches {pattern}. {fix}")
    if not any(os.path.isdir(path) or os.path.getsize(path) for path in found):
        raise InputError(f"{pattern} is empty. Fill it, or take it off the list.")


def file_identity(path: str) -> Hashable:
    """Returns a value that is equal for all paths to one file, through symbolic or hard links."""
    status = os.stat(path)
    # A file system that mounts a bucket may have no inode numbers.
    inode = status.st_ino or os.path.realpath(path)
    return status.st_dev, inode, status.st_size, status.st_mtime_ns


def unique_files(
    paths: Iterable[str], identity: Callable[[str], Hashable] = file_identity
) -> list[str]:
    """Keeps one path per file. It prefers real names, so adding a symlink keeps the order."""
    paths = list(dict.fromkeys(paths))
    chosen: dict[Hashable, str] = {}
    for path in sorted(paths, key=os.path.islink):
        chosen.setdefault(identity(path), path)
    kept = set(chosen.values())
    return [path for path in paths if path in kept]


def excerpts(path: str) -> Iterator[bytes]:
    """Yields what release 0.2.0 recognised a file by: its size, and 16 MiB spread over it."""
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        yield size.to_bytes(8, "little")
        for offset in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
            yield os.pread(file.fileno(), _BLOCK_BYTES, offset)


@contextlib.contextmanager
def error_context(key: str) -> Iterator[None]:
    """Prefixes an InputError with the recipe key or option, and turns an OSError into one."""
    try:
        yield
    except OSError as error:
        cause = f"cannot use {error.filename}: {error.strerror}" if error.filename else error
        raise InputError(f"{key}: {cause}.") from None
    except InputError as error:
        if type(error) is not InputError:
            raise
        raise InputError(f"{key}: {error}") from None
