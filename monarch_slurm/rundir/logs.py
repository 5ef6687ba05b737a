"""Log files: reading their ends, and writing them so that a full disk never ends a process."""

import contextlib
import io
import os
import re
import sys
from pathlib import Path
from typing import IO, Any, BinaryIO

_TAIL_BYTES = 16 * 1024
_BACKLOG_BYTES = 4 * 1024 * 1024


def rotated_path(path: Path) -> Path:
    """The path to which a log is moved when it has grown too long."""
    return path.with_name(f"{path.name}.1")


class GrowingLog:
    """Follows a log from its present end, also through a rotation."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._inode, self._offset = 0, 0
        with contextlib.suppress(OSError):
            found = path.stat()
            self._inode, self._offset = found.st_ino, found.st_size

    def new_lines(self) -> str:
        """The lines that were added since the last call, made printable."""
        added = b""
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            found = os.fstat(file.fileno())
            if found.st_ino != self._inode or found.st_size < self._offset:
                added = self._rest_of_rotated()
                self._inode, self._offset = found.st_ino, 0
            rest, end = _read_from(file, self._offset)
            unfinished = len(rest) - rest.rfind(b"\n") - 1
            unfinished = unfinished if unfinished < _TAIL_BYTES else 0
            added, self._offset = added + rest[: len(rest) - unfinished], end - unfinished
        return printable(added.decode(errors="replace"))

    def _rest_of_rotated(self) -> bytes:
        with contextlib.suppress(OSError), rotated_path(self._path).open("rb") as file:
            is_same = os.fstat(file.fileno()).st_ino == self._inode
            return _read_from(file, self._offset if is_same else 0)[0]
        return b""


def _read_from(file: BinaryIO, offset: int) -> tuple[bytes, int]:
    """Return the bytes from `offset` on and where they end. A long backlog is cut to its end."""
    start = file.seek(max(offset, os.fstat(file.fileno()).st_size - _BACKLOG_BYTES))
    note = f"[{start - offset} bytes are not shown]\n" if start > offset else ""
    return note.encode() + file.read(_BACKLOG_BYTES), file.tell()


def last_lines(path: Path, count: int) -> list[str]:
    """The last lines of a log, reaching back into its rotated part if need be."""
    end = b""
    for part in (path, rotated_path(path)):
        with contextlib.suppress(OSError), part.open("rb") as file:
            room = _TAIL_BYTES - len(end)
            file.seek(max(os.fstat(file.fileno()).st_size - room, 0))
            end = file.read(room) + end
    return printable(end.decode(errors="replace")).splitlines()[-count:]


def tail(path: Path, count: int = 12) -> str:
    """The end of a log, formatted for appending to an error message. Empty for an empty log."""
    lines = last_lines(path, count)
    return "\n  ".join([f"\nThe end of logs/{path.name}:", *lines]) if lines else ""


def printable(text: str) -> str:
    """Remove the control characters, with which a log could drive the reader's terminal."""
    return re.sub(
        r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]+", "", text
    )


class _BestEffortFile(io.FileIO):
    """A file that silently drops the data that it cannot write."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def ignore_output_errors() -> None:
    """From now on, printing to this process's stdout or stderr cannot raise OSError.

    A stream that the caller's program has replaced, as a notebook does, is left as it is.
    """
    for name, original in (("stdout", sys.__stdout__), ("stderr", sys.__stderr__)):
        if original is not None and getattr(sys, name) is original:
            file = _BestEffortFile(original.fileno(), "w", closefd=False)
            stream = io.TextIOWrapper(file, original.encoding, original.errors, write_through=True)
            setattr(sys, name, stream)


def open_log(path: Path) -> IO[bytes]:
    """Open a log for a child process to append to, or the null device if that is not possible."""
    try:
        return path.open("ab")
    except OSError:
        return open(os.devnull, "ab")
