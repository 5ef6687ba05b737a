"""Has this process take the user's Python files from a run's frozen copy.

Only the text comes from the copy. `__file__`, `sys.path[0]` and the working directory stay the
user's, so code finds its data, and leaves its output, where it always did.
"""

import linecache
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import machinery
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from monarch_slurm.errors import InputError
from monarch_slurm.rundir import RunDir, read_json

_USUAL_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


@dataclass(frozen=True)
class FrozenCode:
    folder: Path
    """Holds each file under its whole original path."""

    @classmethod
    def of(cls, rundir: RunDir) -> "FrozenCode | None":
        """That of the latest launch. None if it froze nothing."""
        try:
            name = read_json(pointer_of(rundir))["copy"]
        except FileNotFoundError:
            return None
        except (OSError, ValueError, KeyError) as error:
            raise _lost(rundir, f"{pointer_of(rundir)} cannot be read ({error})") from None
        if name and not (rundir.code / name).is_dir():
            raise _lost(rundir, f"{rundir.code / name} is gone")
        return cls(rundir.code / name) if name else None

    @classmethod
    def in_force(cls) -> "FrozenCode | None":
        return next((finder.code for finder in sys.meta_path if type(finder) is _LateFinder), None)

    def place_of(self, path: str) -> Path:
        return self.folder / os.path.abspath(path).lstrip("/")

    def copy_of(self, path: str) -> Path | None:
        for resolve in (os.path.abspath, os.path.realpath):
            if os.path.exists(copy := self.place_of(resolve(path))):
                return copy
        return None

    def original_of(self, copy: Path) -> str:
        """With links resolved as they were when the copy was made."""
        return str("/" / copy.resolve().relative_to(self.folder.resolve()))

    def adopt(self) -> None:
        """For all later imports, here and in the processes that inherit `sys.path`."""
        if self.in_force():
            return
        sys.path_hooks.insert(0, self._finder_for)
        sys.path_importer_cache.clear()
        sys.meta_path.insert(sys.meta_path.index(machinery.PathFinder) + 1, _LateFinder(self))
        sys.path.append(_Bequest(self.folder / "adopted"))

    def _finder_for(self, path: str) -> Any:
        if (copy := self.copy_of(path)) is None:
            raise ImportError(path)
        return _FolderFinder(path, copy) if copy.is_dir() else _MainFinder(path, copy)


def pointer_of(rundir: RunDir) -> Path:
    return rundir.code / "current.json"


def adopt_code_of(directory: str | None) -> None:
    if directory and (code := FrozenCode.of(RunDir(directory))):
        code.adopt()


def _lost(rundir: RunDir, problem: str) -> InputError:
    return InputError(
        f"The run's frozen code is damaged: {problem}. Restore it, or take the live code with "
        f"`monarch-slurm resume {rundir} --new-code`."
    )


class _Bequest(str):
    """An entry of `sys.path`, which is pickled for a child before that imports anything."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (str(self),)


def _inherit(entry: str) -> _Bequest:
    FrozenCode(Path(entry).parent).adopt()
    return _Bequest(entry)


class FrozenLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, copy: Path) -> None:
        super().__init__(name, path)
        self._copy = copy

    def get_source(self, fullname: str) -> str:
        return decode_source(self._copy.read_bytes())

    def get_code(self, fullname: str) -> CodeType:
        content = self._copy.read_bytes()
        code = compile(content, self.path, "exec", dont_inherit=True)
        lines = [f"{line}\n" for line in decode_source(content).removesuffix("\n").split("\n")]
        # For tracebacks and `inspect`. An entry without a time is never read again from disk.
        linecache.cache[self.path] = (len(content), None, lines, self.path)
        return code


def _spec(name: str, path: str, copy: Path) -> ModuleSpec | None:
    return spec_from_file_location(name, path, loader=FrozenLoader(name, path, copy))


class _FolderFinder:
    """What the copy lacks, such as compiled and ignored modules, comes from the folder itself."""

    def __init__(self, path: str, copy: Path) -> None:
        self.path, self._copy = os.path.abspath(path), copy
        self._live = machinery.FileFinder(self.path, *_USUAL_LOADERS)

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        leaf = name.rpartition(".")[2]
        live = self._live.find_spec(name, target)
        if live and isinstance(live.loader, machinery.ExtensionFileLoader):
            return live
        for file in (f"{leaf}/__init__.py", f"{leaf}.py"):
            if (self._copy / file).is_file():
                return _spec(name, os.path.join(self.path, file), self._copy / file)
        if live is None and (self._copy / leaf).is_dir():
            live = ModuleSpec(name, None)  # a portion of a namespace package
            live.submodule_search_locations = [os.path.join(self.path, leaf)]
        return live

    def invalidate_caches(self) -> None:
        self._live.invalidate_caches()

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """For pkgutil. A package that imports all its modules must not meet those added since."""
        found = {module.name: module.ispkg for module in pkgutil.iter_modules([str(self._copy)])}
        frozen_at = min(path.stat().st_mtime for path in (self._copy, *self._copy.iterdir()))
        for name, is_package in pkgutil.iter_importer_modules(self._live):  # type: ignore[attr-defined]
            spec = self._live.find_spec(name)
            if spec and spec.origin and os.path.getmtime(spec.origin) <= frozen_at:
                found.setdefault(name, is_package)
        return ((prefix + name, is_package) for name, is_package in sorted(found.items()))


@dataclass(frozen=True)
class _MainFinder:
    """For `runpy.run_path`, by which a child of multiprocessing reads the main file again."""

    path: str
    copy: Path

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        return _spec(name, self.path, self.copy) if name == "__main__" else None


@dataclass(frozen=True)
class _LateFinder:
    """Stands before the finders of editable installs, which do not go by `sys.path`."""

    code: FrozenCode

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                is_source = type(spec.loader) is SourceFileLoader
                if is_source and spec.origin and (copy := self.code.copy_of(spec.origin)):
                    spec.loader = FrozenLoader(name, spec.origin, copy)
                return spec
        return None
