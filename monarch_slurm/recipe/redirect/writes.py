"""Deletes the frozen copy of a file that Python code of the run writes to, which makes it live."""

import os
import sys
from typing import Any

from monarch_slurm.recipe.redirect.frozen_files import FrozenFiles

read_while_edited: set[str] = set()
"""The real paths of the files whose copy this process has read while the live file differed."""


def watch_writes() -> None:
    sys.addaudithook(_audit)


def path_of(file: object) -> str | None:
    return os.fsdecode(file) if isinstance(file, str | bytes | os.PathLike) else None


def _note_write(path: str, *, overwrites: bool = False) -> None:
    """From now on every process of the run reads the live file, also after a restart."""
    code = FrozenFiles.in_force()
    if not (code and code.may_hold(path)):
        return
    with FrozenFiles.paused():
        real = os.path.realpath(path)
        if code.copy_of_file(path) or code.copy_of_file(real):
            code.release(path)
    if real in read_while_edited:
        read_while_edited.discard(real)
        if overwrites:
            raise RuntimeError(
                f"{real} has changed since the launch. This process read the launch's frozen copy, "
                "so its write would undo that change, and is refused. A restart reads the file as "
                "it is now. If something else also writes to it, name it in run.live_files."
            )


def _note_unlink(path: str, *, is_folder: bool = False, overwrites: bool = False) -> None:
    """Notes that a name is removed or replaced. If it is a link, its target stays frozen."""
    if not (code := FrozenFiles.in_force()):
        return
    if os.path.islink(path):
        if os.path.islink(frozen_link := code.place_of(path)):
            frozen_link.unlink(missing_ok=True)
    elif is_folder:
        code.release(path)
    else:
        _note_write(path, overwrites=overwrites)


def _audit(
    event: str,
    arguments: tuple[Any, ...],
    # Bound here, because the hook is still called while Python clears this module at exit.
    watched: frozenset[str] = frozenset({"open", "os.rename", "os.remove", "os.truncate"}),
) -> None:
    if event not in watched or FrozenFiles is None or not (code := FrozenFiles.in_force()):
        return
    if not (path := path_of(arguments[0])):
        return
    match event, arguments:
        case "open", (_, _, flags) if flags & (os.O_WRONLY | os.O_RDWR):
            _note_write(path, overwrites=not flags & os.O_APPEND)
        case "os.truncate", _:
            _note_write(path)
        case "os.remove", (_, folder) if code.may_hold(path):
            _note_unlink(_within(folder, path))
        case "os.rename", (_, target, folder, target_folder):
            path, target = _within(folder, path), _within(target_folder, os.fsdecode(target))
            is_folder = os.path.isdir(path)
            _note_unlink(path, is_folder=is_folder)
            _note_unlink(target, is_folder=is_folder, overwrites=True)


def _within(folder: int, path: str) -> str:
    """`folder` is the call's `dir_fd`, or negative without one."""
    return os.path.join(f"/proc/self/fd/{folder}", path) if folder >= 0 else path
