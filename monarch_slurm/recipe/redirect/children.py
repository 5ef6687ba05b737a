"""Passes the frozen copy on to a child `python`, and notices what other commands write."""

import contextlib
import os
import re
import stat
import subprocess
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from monarch_slurm.recipe.redirect.copies import Copies
from monarch_slurm.recipe.redirect.replacing import replace_function, replace_method
from monarch_slurm.recipe.redirect.writes import command_times, note_unlink, note_write, path_of

VARIABLE = "MONARCH_SLURM_FROZEN_CODE"
WRITING_SECONDS = 60
"""A change counts as a command's work if it came this shortly before the command's end."""

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_PYTHON = re.compile(r"python[0-9.]*|torchrun|accelerate|deepspeed")
_SHELL_WORD = re.compile(r"""(>?)\s*(?:'([^']+)'|"([^"]+)"|([^\s'"=<>|;&()]+))""")


def with_frozen_code(environment: Mapping[Any, Any], code: Copies) -> dict[str, str]:
    """Returns the environment in which a `python` adopts the copy as it starts."""
    variables = without_frozen_code(environment)
    search_path = ":".join(filter(None, [_STARTUP, variables.get("PYTHONPATH")]))
    return variables | {VARIABLE: str(code.folder), "PYTHONPATH": search_path}


def without_frozen_code(environment: Mapping[Any, Any]) -> dict[str, str]:
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    variables.pop(VARIABLE, None)
    if _STARTUP in (parts := variables.get("PYTHONPATH", "").split(":")):
        del variables["PYTHONPATH"]
        if kept := [part for part in parts if part != _STARTUP]:
            variables["PYTHONPATH"] = ":".join(kept)
    return variables


def watch_children() -> None:
    replace_method(subprocess.Popen, "__init__", _start)
    replace_method(subprocess.Popen, "wait", _wait)
    replace_function(os, "system", _system)


class _Command:
    """A command that is about to start, and the state of the frozen files that it names."""

    def __init__(self, code: Copies, arguments: Any, folder: Any) -> None:
        parts = arguments if isinstance(arguments, list | tuple) else [arguments]
        texts = [text for text in map(path_of, parts) if text]
        words = [("", text) for text in texts]
        words += [(arrow, "".join(rest)) for arrow, *rest in _SHELL_WORD.findall("\n".join(texts))]
        # Python notes its own writes, so only the target of a `>` needs watching.
        self._is_python = any(_PYTHON.fullmatch(os.path.basename(word)) for _, word in words)
        named = {word for arrow, word in words if arrow or not self._is_python}
        paths = [os.path.join(os.fsdecode(folder or ""), word) for word in named]
        frozen = [path for path in paths if code.copy_of_file(path) or os.path.isdir(path)]
        self._before = {os.path.abspath(path): _state_of(path) for path in frozen}
        self._start = time.time()

    def note_writes(self) -> None:
        end = time.time()
        if not self._is_python:
            command_times.append((max(self._start, end - WRITING_SECONDS), end))
        for path, before in self._before.items():
            _, changed = now = _state_of(path)
            if now != before and not 0 < changed < end - WRITING_SECONDS:
                note_write(path)
                note_unlink(path, is_folder=not before[1])


_commands: weakref.WeakKeyDictionary[Any, _Command] = weakref.WeakKeyDictionary()


def _state_of(path: str) -> tuple[int, float]:
    """Returns the inode, and for a file the time of its last change. Both are 0 if it is absent."""
    with Copies.paused(), contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_ino, 0 if stat.S_ISDIR(found.st_mode) else found.st_ctime
    return 0, 0


def _start(original: Callable[..., None], child: Any, args: Any, *rest: Any, **more: Any) -> None:
    if (code := Copies.in_force()) and VARIABLE in os.environ:
        if more.get("env") is not None:
            more["env"] = with_frozen_code(more["env"], code)
        elif _STARTUP not in os.environ.get("PYTHONPATH", "") and not rest:
            more["env"] = with_frozen_code(os.environ, code)
        _commands[child] = _Command(code, args, more.get("cwd"))
    original(child, args, *rest, **more)


def _wait(original: Callable[..., int], child: Any, *rest: Any, **more: Any) -> int:
    status = original(child, *rest, **more)
    if (command := _commands.pop(child, None)) and status == 0:
        command.note_writes()
    return status


def _system(original: Callable[[Any], int], command: Any) -> int:
    code = Copies.in_force()
    watched = _Command(code, command, None) if code else None
    status = original(command)
    if watched and status == 0:
        watched.note_writes()
    return status
