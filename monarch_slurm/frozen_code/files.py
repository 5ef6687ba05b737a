"""Looks files up in a frozen copy, and patches the standard library for the hooks."""

import contextlib
import functools
import json
import os
import pkgutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any


class FrozenFiles:
    """A folder of frozen files. `adopted` is the instance that this process reads from, if any."""

    adopted: "FrozenFiles | None" = None
    _paused = threading.local()

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """Holds each file under its whole original path."""
        self.index = folder.with_name("files.json")
        self.markers = folder.with_name("changed-during-commands")
        """Holds a marker for each file that changed while the script waited for a command."""
        self.configuration: list[str] = []
        """The original paths of the copied files that are not Python."""
        self._names: frozenset[str] = frozenset()
        """The base names of the copied files. Any other file is known to have no copy."""

    @classmethod
    def in_force(cls) -> "FrozenFiles | None":
        """Returns the adopted copy, unless this thread has paused it."""
        return None if getattr(cls._paused, "is_set", False) else FrozenFiles.adopted

    @classmethod
    @contextlib.contextmanager
    def paused(cls) -> Iterator[None]:
        """Lets this thread see the live files."""
        before, cls._paused.is_set = getattr(cls._paused, "is_set", False), True
        try:
            yield
        finally:
            cls._paused.is_set = before

    def put_in_force(self) -> None:
        try:
            paths = json.loads(self.index.read_bytes())["paths"]
        except (OSError, ValueError, KeyError):  # the index is only a cache of `list_paths`
            paths = self.list_paths()
        self._names = frozenset(map(os.path.basename, paths))
        self.configuration = [path for path in paths if not path.endswith(".py")]
        FrozenFiles.adopted = self

    def list_paths(self) -> list[str]:
        """Returns the original paths of the copied files."""
        copies = (Path(folder, name) for folder, _, names in os.walk(self.folder) for name in names)
        return sorted(str("/" / copy.relative_to(self.folder)) for copy in copies)

    def may_hold(self, path: str) -> bool:
        """Whether `path` may have a copy, judging by its base name. It is cheap, with no I/O."""
        return os.path.basename(path) in self._names

    def place_of(self, path: str) -> Path:
        """Returns where the copy of `path` belongs, whether or not there is one."""
        return self.folder / os.path.abspath(path).lstrip("/")

    def copy_of(self, path: str) -> Path | None:
        """Returns the copy of a file or of a folder."""
        with self.paused():
            for resolve in (os.path.abspath, os.path.realpath):
                with contextlib.suppress(FileNotFoundError):  # the working directory may be gone
                    if os.path.exists(copy := self.place_of(resolve(path))):
                        return copy
        return None

    def copy_of_file(self, path: str) -> Path | None:
        copy = self.copy_of(path) if self.may_hold(path) else None
        return copy if copy and os.path.isfile(copy) else None

    def original_of(self, copy: Path) -> str:
        """Returns the original's path, with links resolved as they were when it was copied."""
        return str("/" / copy.resolve().relative_to(self.folder.resolve()))

    def release(self, path: str) -> None:
        """Deletes the copy of a file, or those in a folder, so that every process reads it live."""
        with self.paused():
            for found in filter(None, map(self.copy_of, [path, os.path.realpath(path)])):
                for copy in list(found.rglob("*")) if found.is_dir() else [found]:
                    if copy.is_file():
                        copy.resolve().unlink(missing_ok=True)


@FrozenFiles.paused()
def differs(path: str, copy: Path) -> bool:
    """Whether the live file has been edited or removed since it was copied."""
    # The live file is read first, because a rank that writes to it deletes the copy beforehand.
    try:
        with open(path, "rb") as file:
            live = file.read(copy.stat().st_size + 1)
    except OSError:
        live = None
    try:
        return live != copy.read_bytes()
    except OSError:
        return False


class _Replacement:
    """A patched function that, like a built-in, never binds as a method and is pickled by name."""

    def __init__(self, name: str, original: Callable[..., Any], call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original)
        self._name, self._call = name, functools.partial(call, original)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._call(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._name,)


def replace_function(module: ModuleType, name: str, call: Callable[..., Any]) -> None:
    """Patches a function. `call` gets the original function, and then the caller's arguments."""
    setattr(module, name, _Replacement(f"{module.__name__}:{name}", getattr(module, name), call))


def replace_method(owner: type, name: str, call: Callable[..., Any]) -> None:
    """Patches a method. `call` gets the original, the instance, and then the caller's arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*arguments: Any, **options: Any) -> Any:
        return call(original, *arguments, **options)

    setattr(owner, name, method)
