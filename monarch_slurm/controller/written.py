"""Whether code whose steps we do not see has saved something."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator

from monarch_slurm.rundir import RunDir

_MAX_ENTRIES = 10_000
"""Looked at under each path."""
_NO_CHECKPOINT = re.compile(r"\..*|wandb|.*tfevents.*|.*\.(log|out|err|txt|csv|jsonl?|ya?ml|pyc)")


def has_written_since(moment: float, rundir: RunDir, args: list[str]) -> bool:
    """In the run directory, or under a path among the arguments. Logs do not count."""
    ours = {str(path) for path in vars(rundir).values()} - {str(rundir)}
    named = [os.path.abspath(path) for arg in args if (path := arg.rpartition("=")[2])]
    return any(
        changed_at > moment
        for root in (str(rundir), *named)
        for changed_at in itertools.islice(_change_times(root, ours), _MAX_ENTRIES)
    )


def _change_times(root: str, ours: set[str]) -> Iterator[float]:
    paths = [root]
    for path in paths:  # breadth first, as it grows
        if path not in ours and not _NO_CHECKPOINT.fullmatch(os.path.basename(path)):
            with contextlib.suppress(OSError):
                if is_folder := os.path.isdir(path):
                    paths += [os.path.join(path, name) for name in os.listdir(path)]
                yield 0 if is_folder else os.path.getmtime(path)
