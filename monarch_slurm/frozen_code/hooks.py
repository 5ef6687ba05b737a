"""The hooks on reads, writes and child processes that make a process use a frozen copy.

`open` and `os.stat` show the copy of a file that someone has edited since the launch. A file that
still equals its copy is opened as usual. When the run's own Python code writes to a file, the copy
is deleted, so the file is live from then on. A child `python` adopts the copy as it starts.

Writes by a program such as `sed` raise no audit event, so nothing tells them from a person's edit.
The copy would be wrong in the first case, and the live file in the second. So a file that changed
while the script was waiting for a command is refused.
"""

import builtins
import contextlib
import hashlib
import io
import os
import re
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from monarch_slurm.frozen_code.files import FrozenFiles, differs, replace_function, replace_method
from monarch_slurm.frozen_code.import_hooks import redirect_imports

VARIABLE = "MONARCH_SLURM_FROZEN_CODE"
BACKGROUND_SECONDS = 60
"""A command counts as a background one if the script has not waited for it within this time."""

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_READ_MODES = ("r", "rb", "rt", "br", "tr")
_ONLY_PYTHON = re.compile(r"(\S*/)?(python[0-9.]*|torchrun|accelerate|deepspeed)( [^>|;&`\n]*)?")

_watches: weakref.WeakKeyDictionary[Any, "_Watch | None"] = weakref.WeakKeyDictionary()
_changed_here: dict[Path, str] = {}
"""Maps a file's marker to the command, run by this process, during which the file changed."""
_read_while_edited: set[str] = set()
"""The real paths of the files whose copy this process has read while the live file differed."""


def adopt(code: FrozenFiles) -> None:
    """Makes this process read from the copy, in place of any copy that it adopted before."""
    if FrozenFiles.adopted is None:
        _install_hooks()
    if FrozenFiles.adopted is None or FrozenFiles.adopted.folder != code.folder:
        code.put_in_force()
        sys.path_importer_cache.clear()


def with_frozen_code(environment: Mapping[Any, Any], code: FrozenFiles) -> dict[str, str]:
    """Returns the environment in which a `python` adopts the copy as it starts."""
    variables = without_frozen_code(environment)
    search_path = ":".join(filter(None, [_STARTUP, variables.get("PYTHONPATH")]))
    return variables | {VARIABLE: str(code.folder), "PYTHONPATH": search_path}


def without_frozen_code(environment: Mapping[Any, Any]) -> dict[str, str]:
    """Returns the environment without what `with_frozen_code` adds."""
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    variables.pop(VARIABLE, None)
    if _STARTUP in (parts := variables.get("PYTHONPATH", "").split(":")):
        del variables["PYTHONPATH"]
        if kept := [part for part in parts if part != _STARTUP]:
            variables["PYTHONPATH"] = ":".join(kept)
    return variables


def _install_hooks() -> None:
    redirect_imports()
    replace_function(io, "open", _open)
    builtins.open = io.open
    replace_method(SourceFileLoader, "get_data", _get_data)  # for `pkgutil.get_data`
    for name in ("stat", "lstat"):
        original = getattr(os, name)
        replace_function(os, name, _stat)
        # shutil looks for the function in these sets.
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in functions:
                functions.add(getattr(os, name))
    sys.addaudithook(_audit)
    replace_method(subprocess.Popen, "__init__", _start)
    for name in ("wait", "communicate", "poll"):
        replace_method(subprocess.Popen, name, _wait)
    replace_method(subprocess.Popen, "send_signal", _send_signal)
    replace_function(os, "system", _system)


def _path_of(file: object) -> str | None:
    return os.fsdecode(file) if isinstance(file, str | bytes | os.PathLike) else None


def _note_write(path: str, *, overwrites: bool = False) -> None:
    """Makes every process of the run read the live file from now on, also after a restart."""
    code = FrozenFiles.in_force()
    if not (code and code.may_hold(path)):
        return
    with FrozenFiles.paused():
        real = os.path.realpath(path)
        if code.copy_of_file(path) or code.copy_of_file(real):
            code.release(path)
    if real in _read_while_edited:
        _read_while_edited.discard(real)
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
    if not (path := _path_of(arguments[0])):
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
    """Resolves `path` against `folder`, which is the call's `dir_fd`, or negative for none."""
    return os.path.join(f"/proc/self/fd/{folder}", path) if folder >= 0 else path


def _refuse_if_changed_during_a_command(code: FrozenFiles, copy: Path) -> None:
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
    """Returns a command, not yet waited for, during which `path` changed, or an empty string."""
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
        """Starts watching a command. Returns None for a `python`, which notes its own writes."""
        is_list = isinstance(arguments, list | tuple) and arguments
        command = _path_of(arguments[0] if is_list else arguments)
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


def _state_of(path: str) -> tuple[int, ...] | None:
    try:
        with FrozenFiles.paused():
            found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _start(original: Callable[..., None], child: Any, args: Any, *rest: Any, **more: Any) -> None:
    if (code := FrozenFiles.in_force()) and VARIABLE in os.environ:
        if more.get("env") is not None:
            more["env"] = with_frozen_code(more["env"], code)
        elif _STARTUP not in os.environ.get("PYTHONPATH", "") and not rest:
            more["env"] = with_frozen_code(os.environ, code)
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
    """Treats a command that the script signals, such as a server, as a background one."""
    _watches.pop(child, None)
    original(child, *rest, **more)


def _system(original: Callable[[Any], int], command: Any) -> int:
    watch = _Watch.begin(command)
    status = original(command)
    if watch:
        watch.mark_changes(status)
    return status


def _copy_if_edited(file: object, *, is_opening: bool) -> Path | None:
    code, path = FrozenFiles.in_force(), _path_of(file)
    if not (code and path and code.may_hold(path)):
        return None
    with FrozenFiles.paused():
        if not ((copy := code.copy_of_file(path)) and differs(path, copy)):
            return None
        _refuse_if_changed_during_a_command(code, copy)
        real = os.path.realpath(path)
    if is_opening and real not in _read_while_edited:
        _read_while_edited.add(real)
        if sys.stderr and not path.endswith(".py"):
            print(
                f"note: {path} has changed since the launch, and the run reads its frozen copy. "
                "`resume --new-code` takes the change, and run.live_files keeps a file live.",
                file=sys.stderr,
            )
    return copy


def _open(original: Callable[..., Any], file: Any, mode: Any = "r", *rest: Any, **more: Any) -> Any:
    is_plain_read = mode in _READ_MODES and len(rest) <= 5 and not more.get("opener")
    if is_plain_read and (copy := _copy_if_edited(file, is_opening=True)):
        # With an opener, the file object keeps the name that was asked for.
        options = more | {"opener": lambda _, flags: os.open(copy, flags)}
        with contextlib.suppress(FileNotFoundError):
            return original(file, mode, *rest, **options)
    return original(file, mode, *rest, **more)


def _get_data(original: Callable[..., bytes], loader: SourceFileLoader, path: str) -> bytes:
    # Python would store the bytecode of a copied module as that of the live one.
    copy = None if str(path).endswith(".py") else _copy_if_edited(path, is_opening=True)
    return original(loader, str(copy) if copy else path)


def _stat(original: Callable[..., os.stat_result], path: Any, **options: Any) -> os.stat_result:
    """Stats the copy of an edited or deleted file, so that the result agrees with `open`."""
    if options.get("dir_fd") is None and (copy := _copy_if_edited(path, is_opening=False)):
        with FrozenFiles.paused(), contextlib.suppress(FileNotFoundError):
            is_link = os.path.islink(path)
            if not is_link or (original.__name__ == "stat" and options.get("follow_symlinks", 1)):
                return os.stat(copy)
    return original(path, **options)
