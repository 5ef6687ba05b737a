"""Tells the files that a run has written, which are read live, from those that a person edited."""

import contextlib
import hashlib
import math
import os
import sys
from collections import deque
from pathlib import Path
from typing import Any

from monarch_slurm.recipe.redirect.copies import CONFIG_SUFFIXES_WITH_JSON, Copies

MAX_STAMPS = 200
"""Keeps a script that rewrites a whole dataset from filling the home folder with stamps."""

_stamped: set[str] = set()
read_while_edited: set[str] = set()
"""The real paths of the files whose copy this process has read while the live file differed."""
command_times: deque[tuple[float, float]] = deque(maxlen=1000)
"""When this process's commands ran, other than Python. Their writes raise no audit event here."""


def watch_writes() -> None:
    sys.addaudithook(_audit)


def path_of(file: object) -> str | None:
    return os.fsdecode(file) if isinstance(file, str | bytes | os.PathLike) else None


def note_write(path: str, *, overwrites: bool = False) -> None:
    """From now on every process of the run reads the live file, also after a restart."""
    code = Copies.in_force()
    may_be_frozen_elsewhere = overwrites and path.lower().endswith(CONFIG_SUFFIXES_WITH_JSON)
    if not (code and (code.may_hold(path) or may_be_frozen_elsewhere)):
        return
    with Copies.paused():
        real = os.path.realpath(path)
        is_frozen = code.copy_of_file(path) or code.copy_of_file(real)
        if is_frozen or real in _stamped or (overwrites and len(_stamped) < MAX_STAMPS):
            _tell_other_runs(real)
        if is_frozen:
            code.release(path)
    if real in read_while_edited:
        read_while_edited.discard(real)
        if overwrites:
            raise RuntimeError(
                f"{real} has changed since the launch. This process read the launch's frozen copy, "
                "so its write would undo that change, and is refused. A restart reads the file as "
                "it is now. If something else also writes to it, name it in run.live_files."
            )


def note_unlink(path: str, *, is_folder: bool = False, overwrites: bool = False) -> None:
    """Like `note_write`, for a name that is removed or replaced. A link's target is not written."""
    if not (code := Copies.in_force()):
        return
    if os.path.islink(path):
        if os.path.islink(frozen_link := code.place_of(path)):
            frozen_link.unlink(missing_ok=True)
    elif is_folder:
        code.release(path)
    else:
        note_write(path, overwrites=overwrites)


def was_changed_by_a_run(real: str, copy: Path) -> bool:
    """True if another run has written to the file since it was frozen, as those of a sweep may."""
    with contextlib.suppress(OSError):
        return _stamp_of(real).stat().st_mtime >= copy.stat().st_mtime
    return False


def was_changed_by_a_command(real: str) -> bool:
    with contextlib.suppress(OSError):
        changed = os.stat(real).st_ctime
        # The kernel's time for files lags by a tick, and some file systems keep whole seconds.
        slack = 1 if changed == math.floor(changed) else 0.02
        return any(start - slack <= changed <= end for start, end in list(command_times))
    return False


def _tell_other_runs(real: str) -> None:
    with contextlib.suppress(OSError):  # some nodes cannot write to the home folder
        if os.path.getsize(real):  # no run has frozen a file that is new
            (stamp := _stamp_of(real)).parent.mkdir(0o700, parents=True, exist_ok=True)
            stamp.touch()
            _stamped.add(real)


def _stamp_of(real: str) -> Path:
    """Returns an empty file whose time is when a run of this user last wrote to `real`."""
    state = os.environ.get("XDG_STATE_HOME", "")
    home = state if os.path.isabs(state) else os.path.expanduser("~/.local/state")
    return Path(home, "monarch-slurm/written", hashlib.sha256(os.fsencode(real)).hexdigest())


def _audit(
    event: str,
    arguments: tuple[Any, ...],
    # Bound here, because the hook is still called while Python clears this module at exit.
    watched: frozenset[str] = frozenset({"open", "os.rename", "os.remove", "os.truncate"}),
) -> None:
    if event not in watched or Copies is None or not (code := Copies.in_force()):
        return
    if not (path := path_of(arguments[0])):
        return
    match event, arguments:
        case "open", (_, _, flags) if flags & (os.O_WRONLY | os.O_RDWR):
            note_write(path, overwrites=not flags & os.O_APPEND)
        case "os.truncate", _:
            note_write(path)
        case "os.remove", (_, folder) if code.may_hold(path):
            note_unlink(_within(folder, path))
        case "os.rename", (_, target, folder, target_folder):
            path, target = _within(folder, path), _within(target_folder, os.fsdecode(target))
            is_folder = os.path.isdir(path)
            note_unlink(path, is_folder=is_folder)
            note_unlink(target, is_folder=is_folder, overwrites=True)


def _within(folder: int, path: str) -> str:
    """`folder` is the call's `dir_fd`, or negative without one."""
    return os.path.join(f"/proc/self/fd/{folder}", path) if folder >= 0 else path
