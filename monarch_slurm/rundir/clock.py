"""The time that a run's files are written in: the file server's, as hosts' clocks may disagree."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

_TOLERANCE_SECONDS = 2

_offset: float | None = None


def now() -> float:
    return time.time() + (_offset or 0)


def sync_with(folder: Path) -> None:
    """From the date of a new file there. The first folder that can be written to decides."""
    global _offset
    if _offset is None:
        with contextlib.suppress(OSError):
            before = time.time()
            with tempfile.TemporaryFile(dir=folder) as probe:
                theirs = os.fstat(probe.fileno()).st_mtime
            gap = theirs - min(max(theirs, before), time.time())
            _offset = gap if abs(gap) > _TOLERANCE_SECONDS else 0
