"""Output streams whose failure, such as a log on a full disk, never ends a process of a run."""

import io
import os
import sys
from pathlib import Path
from typing import IO, Any


class _BestEffortFile(io.FileIO):
    """Drops what cannot be written."""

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
    """Opens a log for a child process to append to, or the null device if that is not possible."""
    try:
        return path.open("ab")
    except OSError:
        return open(os.devnull, "ab")
