"""Waits out a shared file system that is absent or read-only for a while."""

import logging
import os
import time
from collections.abc import Callable

from monarch_slurm.errors import OutageError
from monarch_slurm.rundir import RunDir, is_disk_full, try_writing

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 120


def why_unusable(rundir: RunDir) -> str | None:
    """Why the run directory cannot be written, or None. A full disk does not count as an outage."""
    try:
        try_writing(rundir.control)
    except OSError as error:
        if not is_disk_full(error):
            return error.strerror
    return None


def wait_for_filesystem(
    rundir: RunDir, trouble: Callable[[RunDir], str | None] = why_unusable
) -> str | None:
    """Wait until `trouble` finds no problem. Return the problem that is left if time runs out."""
    if problem := trouble(rundir):
        logger.warning("Waiting up to %s s for %s: %s.", PATIENCE_SECONDS, rundir, problem)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while problem and time.monotonic() < deadline:
        time.sleep(0.5)
        problem = trouble(rundir)
    return problem


def _why_absent(rundir: RunDir) -> str | None:
    try:
        os.listdir(rundir.journal)
    except OSError as error:
        return error.strerror
    return None


def wait_until_present(rundir: RunDir) -> None:
    """Wait until the journal can be listed, or raise OutageError."""
    if problem := wait_for_filesystem(rundir, _why_absent):
        raise OutageError(rundir, problem)
