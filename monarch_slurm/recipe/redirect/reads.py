"""Has `open` and `os.stat` show the frozen copy of a file that someone has edited since.

A file that still equals its copy is opened as usual, and so is every file opened for writing.
"""

import builtins
import contextlib
import io
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from monarch_slurm.recipe.redirect.commands import refuse_if_changed_during_a_command
from monarch_slurm.recipe.redirect.frozen_files import FrozenFiles, differs
from monarch_slurm.recipe.redirect.monkeypatch import replace_function, replace_method
from monarch_slurm.recipe.redirect.writes import path_of, read_while_edited

_READ_MODES = ("r", "rb", "rt", "br", "tr")


def redirect_reads() -> None:
    replace_function(io, "open", _open)
    builtins.open = io.open
    replace_method(SourceFileLoader, "get_data", _get_data)  # for `pkgutil.get_data`
    for name in ("stat", "lstat"):
        original = getattr(os, name)
        replace_function(os, name, _stat)
        # shutil looks for the function in these sets.
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            functions.update([getattr(os, name)] if original in functions else [])


def _copy_if_edited(file: object, *, is_opening: bool) -> Path | None:
    code, path = FrozenFiles.in_force(), path_of(file)
    if not (code and path and code.may_hold(path)):
        return None
    with FrozenFiles.paused():
        if not ((copy := code.copy_of_file(path)) and differs(path, copy)):
            return None
        refuse_if_changed_during_a_command(code, copy)
        real = os.path.realpath(path)
    if is_opening and real not in read_while_edited:
        read_while_edited.add(real)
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
    """A frozen file exists, and has the size that `open` will find, whatever became of it."""
    if options.get("dir_fd") is None and (copy := _copy_if_edited(path, is_opening=False)):
        with FrozenFiles.paused(), contextlib.suppress(FileNotFoundError):
            is_link = os.path.islink(path)
            if not is_link or (original.__name__ == "stat" and options.get("follow_symlinks", 1)):
                return os.stat(copy)
    return original(path, **options)
