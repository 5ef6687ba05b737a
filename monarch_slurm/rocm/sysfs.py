"""Reads the kernel's small text files. An unreadable one gives None, and a garbled one an error."""

import os
import re
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from monarch_slurm.errors import InputError

MOST_CPUS = 8192
"""Linux cannot be built for more CPUs than this."""
_MOST_BYTES = 65536
_PROPERTY = re.compile(r"(\w+)\s+([0-9]{1,20})")
_CPU_RANGE = re.compile(r"\s*([0-9]{1,5})(?:\s*-\s*([0-9]{1,5}))?\s*")


class MalformedError(InputError):
    """A file does not hold what the kernel writes there."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(path, problem)

    def __str__(self) -> str:
        path, problem = self.args
        return f"{path} is malformed: {problem}. If it is a copy, take it from the node again."


def read_text(path: Path) -> str | None:
    """Returns the file's content without surrounding white space."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # never block on a named pipe
        try:
            content = os.read(descriptor, _MOST_BYTES + 1)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    if len(content) > _MOST_BYTES:
        raise MalformedError(path, f"it is longer than {_MOST_BYTES} bytes")
    return content.decode("ascii", "replace").strip()


def read_integer(path: Path) -> int | None:
    """Returns the file's number, or None for -1, by which the kernel means "unknown"."""
    if (text := read_text(path)) is None:
        return None
    if not re.fullmatch(r"-?[0-9]{1,20}", text):
        raise MalformedError(path, f"{text[:40]!r} is not a number")
    return int(text) if int(text) >= 0 else None


def read_properties(path: Path, *required: str) -> dict[str, int] | None:
    """Reads one of KFD's files, whose lines have a key and an unsigned number."""
    if (text := read_text(path)) is None:
        return None
    found: dict[str, int] = {}
    for line in filter(None, map(str.strip, text.splitlines())):
        if not (match := _PROPERTY.fullmatch(line)) or (value := int(match[2])) >= 2**64:
            raise MalformedError(path, f"{line[:40]!r} is not a key and a 64-bit number")
        if found.setdefault(match[1].lower(), value) != value:
            raise MalformedError(path, f"{match[1]} has two values")
    for key in required:
        if key not in found:
            raise MalformedError(path, f"it lacks {key}")
    return found


def read_cpus(path: Path) -> tuple[int, ...] | None:
    """Reads a file that holds a list of CPUs."""
    text = read_text(path)
    try:
        return None if text is None else parse_cpus(text)
    except ValueError as error:
        raise MalformedError(path, str(error)) from None


def parse_cpus(text: str) -> tuple[int, ...]:
    """Parses a list such as `0-7,64-71`, or raises ValueError."""
    cpus: set[int] = set()
    for part in text.split(",") if text.strip() else ():
        match = _CPU_RANGE.fullmatch(part)
        if not match or not int(match[1]) <= (last := int(match[2] or match[1])) < MOST_CPUS:
            raise ValueError(f"{part[:40]!r} is not a CPU or a rising range below {MOST_CPUS}")
        cpus.update(range(int(match[1]), last + 1))
    return tuple(sorted(cpus))


def format_cpus(cpus: Iterable[int]) -> str:
    """Formats numbers as a list such as `0-7,64-71`."""
    by_offset = groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])
    runs = [[cpu for _, cpu in run] for _, run in by_offset]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def entries(folder: Path) -> list[Path]:
    """Returns the folder's entries in order, or none if it cannot be listed."""
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def numbered(folder: Path, prefix: str = "") -> dict[int, Path]:
    """Returns the entries that are named by the prefix and a number, in the numbers' order."""
    name = re.compile(f"{prefix}(0|[1-9][0-9]*)")
    found = {
        int(match[1]): path for path in entries(folder) if (match := name.fullmatch(path.name))
    }
    return dict(sorted(found.items()))
