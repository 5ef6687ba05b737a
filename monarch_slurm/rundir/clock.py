"""The clock of a run's files. It is the file server's, because hosts' clocks may disagree."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

_TOLERANCE_SECONDS = 2

_offset: float | None = None


def now() -> float:
    """The Unix time by the file server's clock, or by this host's until `sync_with` is called."""
    return time.time() + (_offset or 0)


def sync_with(folder: Path) -> None:
    """Set the clock by the date of a new file in the folder. Only the first success counts."""
    global _offset
    if _offset is None:
        with contextlib.suppress(OSError):
            before = time.time()
            with tempfile.TemporaryFile(dir=folder) as probe:
                theirs = os.fstat(probe.fileno()).st_mtime
            gap = theirs - min(max(theirs, before), time.time())
            _offset = gap if abs(gap) > _TOLERANCE_SECONDS else 0
