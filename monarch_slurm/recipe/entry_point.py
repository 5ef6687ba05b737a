"""Parses, checks and imports the code that `run.task`, `run.script` or `run.program` names."""

import ast
import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from monarch_slurm.errors import InputError
from monarch_slurm.frozen_code import FrozenCode
from monarch_slurm.frozen_code.import_hooks import FrozenLoader

_MODULE = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")


@dataclass(frozen=True)
class EntryPoint:
    """A file or a module, and optionally a function or class in it, written `SOURCE:NAME`."""

    source: str
    """The path of a file, or the name of a module."""
    function: str | None

    @classmethod
    def parse(cls, text: str) -> "EntryPoint":
        source, _, function = text.rpartition(":")
        return cls(source, function) if source and function.isidentifier() else cls(text, None)

    @property
    def is_file(self) -> bool:
        return self.source.endswith(".py") or not _MODULE.fullmatch(self.source)

    def extend_import_path(self) -> None:
        """Adds to `sys.path` what `python` adds for a file, or for `-m`."""
        code = FrozenCode.in_force()
        copy = code.copy_of(self.source) if code and self.is_file else None
        real = code.original_of(copy) if code and copy else os.path.realpath(self.source)
        sys.path.insert(0, os.path.dirname(real) if self.is_file else "")

    @property
    def text_file(self) -> Path:
        """The file to read the source from: its frozen copy, if this process has adopted one."""
        code = FrozenCode.in_force()
        return (code and code.copy_of(self.source)) or Path(self.source)

    def loader(self, name: str) -> FrozenLoader:
        return FrozenLoader(name, self.source, self.text_file)

    def import_source(self) -> ModuleType:
        self.extend_import_path()
        if not self.is_file:
            return importlib.import_module(self.source)
        name = Path(self.source).stem
        while taken := sys.modules.get(name):  # a file may be named like a module in use
            if getattr(taken, "__file__", None) == self.source:
                return taken
            name += "_"
        loader = self.loader(name)
        spec = importlib.util.spec_from_file_location(name, self.source, loader=loader)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module

    def __str__(self) -> str:
        return f"{self.source}:{self.function}" if self.function else self.source


def check_entry_point(key: str, text: str, *, same_python: bool) -> None:
    """Refuses a bad entry point without running it. Another Python may know more modules."""
    entry = EntryPoint.parse(text)
    if entry.function and key == "run.script":
        raise InputError(f"run.script runs a whole file or module. Leave out :{entry.function}.")
    if not entry.function and key == "run.task":
        raise InputError(f"run.task names a class. Write {entry.source}:YourTask.")
    if not entry.is_file:
        package = entry.source.partition(".")[0]
        is_here = os.path.isdir(package) or os.path.isfile(f"{package}.py")
        if same_python and not is_here and importlib.util.find_spec(package) is None:
            raise InputError(f"{key}: there is no module {package}. A file's name ends in .py.")
        return
    try:
        tree = ast.parse(entry.text_file.read_bytes(), entry.source)
    except OSError as error:
        hint = "Arguments go in run.args." if " " in Path(text).name else "Check the path."
        raise InputError(f"{key}: cannot read {entry.source}: {error.strerror}. {hint}") from None
    except (SyntaxError, ValueError, RecursionError) as error:
        if same_python:
            raise InputError(f"{key}: {entry.source} is not valid Python: {error}.") from None
        return
    words = {
        value for node in ast.walk(tree) for value in vars(node).values() if type(value) is str
    }
    if entry.function and not {entry.function, "*"} & words:
        raise InputError(f"{key}: {entry.source} defines no {entry.function}. Check the name.")
