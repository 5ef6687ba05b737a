"""The runs that `list` shows. Each has its own file in the user's home, so writes never race."""

import contextlib
import hashlib
import os
from pathlib import Path

from monarch_slurm.errors import NewerFormatError
from monarch_slurm.rundir import RunDir, read_json, write_json
from monarch_slurm.rundir.user_folders import user_folder


def register_run(rundir: RunDir) -> None:
    """Register a run for `list`. This does nothing if the home is full, read-only or absent."""
    name = hashlib.sha256(os.fsencode(os.path.realpath(rundir.path))).hexdigest()[:32]
    with contextlib.suppress(OSError):
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(_folder() / f"{name}.json", {"dir": str(rundir)}, durable=False)


def registered_runs() -> list[RunDir]:
    """The registered runs that still exist. Missing ones stay registered, in case of an outage."""
    found = []
    for entry in sorted(_folder().glob("*.json")):
        try:
            rundir = RunDir(read_json(entry)["dir"])
        except (OSError, ValueError, KeyError, TypeError, NewerFormatError):
            continue
        try:
            rundir.journal.stat()
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            pass  # `list` shows the run as unreadable
        found.append(rundir)
    return found


def _folder() -> Path:
    return user_folder("STATE") / "runs"
