"""Refuses to read a frozen file that changed while the script was waiting for a command.

Writes by a program such as `sed` raise no audit event, so nothing tells them from a person's edit.
The frozen copy would be wrong in the first case, and the live file in the second.
"""

import contextlib
import hashlib
import os
import re
import subprocess
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from monarch_slurm.recipe.redirect.frozen_files import FrozenFiles, differs
from monarch_slurm.recipe.redirect.monkeypatch import replace_function, replace_method
from monarch_slurm.recipe.redirect.writes import path_of

BACKGROUND_SECONDS = 60
"""A command runs in the background if the script has not begun to wait for it by then."""

_ONLY_PYTHON = re.compile(r"(\S*/)?(python[0-9.]*|torchrun|accelerate|deepspeed)( [^>|;&`\n]*)?")
_changed_here: dict[Path, str] = {}
"""By marker, the command of this process during which the file changed."""


def watch_commands() -> None:
    replace_method(subprocess.Popen, "__init__", _start)
    for name in ("wait", "communicate", "poll"):
        replace_method(subprocess.Popen, name, _wait)
    replace_method(subprocess.Popen, "send_signal", _send_signal)
    replace_function(os, "system", _system)


def refuse_if_changed_during_a_command(code: FrozenFiles, copy: Path) -> None:
    marker = _marker_of(code, path := code.original_of(copy))
    try:
        command = marker.read_text()
    except OSError:
        if not (command := _changed_here.get(marker) or _running_command_that_saw_change(path)):
            return
    raise RuntimeError(
        f"{path} is frozen, and it changed while the script ran {command}, so it is not known "
        "which version to read. If the command changes it, name it in run.live_files. If you "
        f"edited it, `resume --new-code` takes the edit; to keep the frozen copy, delete {marker} "
        "if it exists, and resume."
    )


def _running_command_that_saw_change(path: str) -> str:
    """A script may read a command's output before it waits for the command."""
    for watch in [*_watches.values()]:
        if watch and not watch.is_background and watch.has_seen_change(path):
            return ascii(watch.command)
    return ""


def _marker_of(code: FrozenFiles, real: str) -> Path:
    return code.markers / hashlib.sha256(os.fsencode(real)).hexdigest()


class _Watch:
    """The state of the frozen configuration files at the start of a command."""

    def __init__(self, code: FrozenFiles, command: Any) -> None:
        self._code, self.command = code, command
        self._before = {path: _state_of(path) for path in code.configuration}
        self._started = time.monotonic()

    @classmethod
    def begin(cls, arguments: Any) -> "_Watch | None":
        """None for a child `python`, which notes its own writes."""
        is_list = isinstance(arguments, list | tuple) and arguments
        command = path_of(arguments[0] if is_list else arguments)
        if (code := FrozenFiles.in_force()) and command and not _ONLY_PYTHON.fullmatch(command):
            return cls(code, arguments)
        return None

    @property
    def is_background(self) -> bool:
        return time.monotonic() - self._started >= BACKGROUND_SECONDS

    def has_seen_change(self, path: str) -> bool:
        return path in self._before and _state_of(path) != self._before[path]

    def mark_changes(self, status: int) -> None:
        for path in self._before:
            copy = self._code.copy_of_file(path) if self.has_seen_change(path) else None
            if copy and differs(path, copy):
                marker = _marker_of(self._code, self._code.original_of(copy))
                _changed_here[marker] = command = ascii(self.command)
                if status == 0:  # a command that crashed must not make the restart fail as well
                    with contextlib.suppress(OSError):
                        marker.parent.mkdir(exist_ok=True)
                        marker.write_text(command)


_watches: weakref.WeakKeyDictionary[Any, _Watch | None] = weakref.WeakKeyDictionary()


def _state_of(path: str) -> tuple[int, ...] | None:
    try:
        with FrozenFiles.paused():
            found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _start(original: Callable[..., None], child: Any, args: Any, *rest: Any, **more: Any) -> None:
    _watches[child] = _Watch.begin(args)
    original(child, args, *rest, **more)


def _wait(original: Callable[..., Any], child: Any, *rest: Any, **more: Any) -> Any:
    watch = _watches.get(child)
    is_awaited = watch and not watch.is_background
    result = original(child, *rest, **more)
    if is_awaited and child.returncode is not None and (watch := _watches.pop(child, None)):
        watch.mark_changes(child.returncode)
    return result


def _send_signal(original: Callable[..., None], child: Any, *rest: Any, **more: Any) -> None:
    """A command that the script stops, such as a server, ran in the background."""
    _watches.pop(child, None)
    original(child, *rest, **more)


def _system(original: Callable[[Any], int], command: Any) -> int:
    watch = _Watch.begin(command)
    status = original(command)
    if watch:
        watch.mark_changes(status)
    return status
