"""Reads the ends of log files."""

import os
import re
from pathlib import Path

_TAIL_BYTES = 16 * 1024


class GrowingLog:
    """Gives the lines that are added from now on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = path.stat().st_size if path.exists() else 0

    def new_lines(self) -> str:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                added = file.read()
        except OSError:
            return ""
        added = added[: added.rfind(b"\n") + 1]
        self._offset += len(added)
        return printable(added.decode(errors="replace"))


def last_lines(path: Path, count: int) -> list[str]:
    try:
        with path.open("rb") as file:
            file.seek(max(os.fstat(file.fileno()).st_size - _TAIL_BYTES, 0))
            return printable(file.read().decode(errors="replace")).splitlines()[-count:]
    except OSError:
        return []


def tail(path: Path, count: int = 12) -> str:
    """The end of a log, worded to follow an error message. Empty if the log is."""
    lines = last_lines(path, count)
    return (
        "".join([f"\nThe end of logs/{path.name}:", *(f"\n  {line}" for line in lines)])
        if lines
        else ""
    )


def printable(text: str) -> str:
    """Less the control characters, with which a log could drive the reader's terminal."""
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]", "", text)
