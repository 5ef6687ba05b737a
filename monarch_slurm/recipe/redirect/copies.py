"""Finds a file's frozen copy, and deletes the copy of a file that is to be read live."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path

CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin")
CONFIG_SUFFIXES_WITH_JSON = (*CONFIG_SUFFIXES, ".json", ".json5", ".jsonc")


class Copies:
    adopted: "Copies | None" = None
    _paused = threading.local()

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """Holds each file under its whole original path."""
        self.index = folder.with_name("files.json")
        self._names: frozenset[str] = frozenset()
        """The base names of the copied files. Any other file is known to have no copy."""

    @classmethod
    def in_force(cls) -> "Copies | None":
        return None if getattr(cls._paused, "is_set", False) else Copies.adopted

    @classmethod
    @contextlib.contextmanager
    def paused(cls) -> Iterator[None]:
        """Has this thread see the live files."""
        before, cls._paused.is_set = getattr(cls._paused, "is_set", False), True
        try:
            yield
        finally:
            cls._paused.is_set = before

    def put_in_force(self) -> None:
        try:
            self._names = frozenset(json.loads(self.index.read_bytes())["names"])
        except (OSError, ValueError, KeyError):  # the index only saves every rank this search
            self._names = frozenset(self.list_names())
        Copies.adopted = self

    def list_names(self) -> list[str]:
        return sorted({name for _, _, files in os.walk(self.folder) for name in files})

    def may_hold(self, path: str) -> bool:
        """Does no I/O, so it can be asked about every file that a process touches."""
        return os.path.basename(path) in self._names

    def place_of(self, path: str) -> Path:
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
        """With links resolved as they were when the copy was made."""
        return str("/" / copy.resolve().relative_to(self.folder.resolve()))

    def release(self, path: str) -> None:
        """Deletes the copy of a file, or those in a folder, so that every process reads it live."""
        with self.paused():
            for found in filter(None, map(self.copy_of, [path, os.path.realpath(path)])):
                for copy in list(found.rglob("*")) if found.is_dir() else [found]:
                    if copy.is_file():
                        copy.resolve().unlink(missing_ok=True)
