"""Makes modules, and the script that `python` was started with, come from the frozen copy."""

import contextlib
import io
import linecache
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from importlib import machinery
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from monarch_slurm.frozen_code.files import FrozenFiles, replace_function, replace_method

_RUN_SCRIPT = "exec(__loader__.prepare(globals()))"
_USUAL_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def redirect_imports() -> None:
    """Installs the import hooks in this process."""
    sys.path_hooks.insert(0, _finder_for)
    # This covers editable installs and `spec_from_file_location`, which bypass `sys.path`.
    replace_method(SourceFileLoader, "get_code", _get_code)
    replace_function(io, "open_code", _open_code)  # for `runpy.run_path`


def redirect_script(script: str) -> None:
    """Runs the script from its copy. Call it at start-up, before Python asks the path hooks."""
    code = FrozenFiles.in_force()
    if not (code and (copy := code.copy_of_file(script))):
        return

    def finder_for_script(path: str) -> "_ScriptFinder":
        if os.path.abspath(path) != os.path.abspath(script):
            raise ImportError(path)
        sys.path_hooks.remove(finder_for_script)
        return _ScriptFinder(path, copy, os.path.dirname(code.original_of(copy)))

    sys.path_hooks.insert(0, finder_for_script)


class FrozenLoader(SourceFileLoader):
    """Loads a module from `copy`, while its `__file__` and tracebacks name the original `path`."""

    def __init__(self, name: str, path: str, copy: Path) -> None:
        super().__init__(name, path)
        self._copy = copy

    def get_source(self, fullname: str) -> str:
        return decode_source(_read_source(self.path, self._copy))

    def get_code(self, fullname: str) -> CodeType:
        return compile(_read_source(self.path, self._copy), self.path, "exec", dont_inherit=True)


def _read_source(path: str, copy: Path) -> bytes:
    try:
        content = copy.read_bytes()
    except FileNotFoundError:  # another rank has just rewritten the file
        content = Path(path).read_bytes()
    with contextlib.suppress(SyntaxError, UnicodeError):  # the compiler has the better message
        lines = [f"{line}\n" for line in decode_source(content).removesuffix("\n").split("\n")]
        # Tracebacks and `inspect` read this cache. An entry with no mtime is never reloaded.
        linecache.cache[path] = (len(content), None, lines, path)
    return content


def _get_code(original: Callable[..., Any], loader: SourceFileLoader, fullname: str) -> Any:
    code, path = FrozenFiles.in_force(), os.fspath(loader.path)
    if code and (copy := code.copy_of_file(path)):
        return loader.source_to_code(_read_source(path, copy), path)
    return original(loader, fullname)


def _open_code(original: Callable[[str], Any], path: str) -> Any:
    code = FrozenFiles.in_force()
    if code and (copy := code.copy_of_file(path)):
        return io.BytesIO(_read_source(path, copy))
    return original(path)


def _finder_for(path: str) -> Any:
    code = FrozenFiles.in_force()
    if code and (copy := code.copy_of(path)) and copy.is_dir():
        return _FolderFinder(path, copy)
    raise ImportError(path)


def _spec(name: str, path: str, copy: Path) -> ModuleSpec | None:
    return spec_from_file_location(name, path, loader=FrozenLoader(name, path, copy))


class _FolderFinder:
    """Finds modules in a folder's copy. Compiled and ignored ones come from the folder itself."""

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
        """Lists modules for pkgutil, without those that were added after the launch."""
        found = {module.name: module.ispkg for module in pkgutil.iter_modules([str(self._copy)])}
        frozen_at = min(path.stat().st_mtime for path in (self._copy, *self._copy.iterdir()))
        for name, is_package in pkgutil.iter_importer_modules(self._live):  # type: ignore[attr-defined]
            spec = self._live.find_spec(name)
            if spec and spec.origin and os.path.getmtime(spec.origin) <= frozen_at:
                found.setdefault(name, is_package)
        return ((prefix + name, is_package) for name, is_package in sorted(found.items()))


class _ScriptFinder(FrozenLoader):
    """Runs a script's copy. Python treats a script with a finder as a zip app with a `__main__`."""

    def __init__(self, path: str, copy: Path, folder: str) -> None:
        super().__init__("__main__", path, copy)
        self._folder = folder

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        return spec_from_file_location(name, self.path, loader=self) if name == "__main__" else None

    def get_code(self, fullname: str) -> CodeType:
        return compile(_RUN_SCRIPT, "<frozen runpy>", "exec", dont_inherit=True)

    def prepare(self, main: dict[str, Any]) -> CodeType:
        """Sets up `__main__` and `sys.path` as Python does for a script, and returns its code."""
        loader = FrozenLoader("__main__", self.path, self._copy)
        main.update(__spec__=None, __package__=None, __cached__=None, __loader__=loader)
        sys.path_importer_cache.pop(self.path, None)
        sys.path[:1] = [] if getattr(sys.flags, "safe_path", False) else [self._folder]
        return loader.get_code("__main__")
