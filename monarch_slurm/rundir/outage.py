"""Sits out a shared file system that is absent or read-only for a while."""

import os
import sys
import time
from collections.abc import Callable

from monarch_slurm.errors import OutageError
from monarch_slurm.rundir import RunDir, is_disk_full, try_writing

PATIENCE_SECONDS = 120


def why_unusable(rundir: RunDir) -> str | None:
    """A full disk is no outage: it does not pass by itself."""
    try:
        try_writing(rundir.control)
    except OSError as error:
        if not is_disk_full(error):
            return error.strerror
    return None


def wait_for_filesystem(
    rundir: RunDir, trouble: Callable[[RunDir], str | None] = why_unusable
) -> str | None:
    """Waits until there is no `trouble`. Returns what is left of it when patience runs out."""
    if problem := trouble(rundir):
        print(f"Waiting up to {PATIENCE_SECONDS} s for {rundir}: {problem}.", file=sys.stderr)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while problem and time.monotonic() < deadline:
        time.sleep(0.5)
        problem = trouble(rundir)
    return problem


def why_absent(rundir: RunDir) -> str | None:
    try:
        os.listdir(rundir.journal)
    except OSError as error:
        return error.strerror
    return None


def wait_until_present(rundir: RunDir) -> None:
    if problem := wait_for_filesystem(rundir, why_absent):
        raise OutageError(rundir, problem)
