"""Repeats recorded imports in a standby, hides them, and reveals each when the script asks for it.

Revealing an import also does what it did to the process: it sets its variables, adds its warning
filters and entries of `sys.path`, and prints its output.
"""

import contextlib
import importlib
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import EXTENSION_SUFFIXES
from types import ModuleType
from typing import Any

from monarch_slurm.actor.host import memfd_create
from monarch_slurm.worker.preload import modules
from monarch_slurm.worker.preload.modules import GlobalChange, GlobalsWatch
from monarch_slurm.worker.preload.process_state import ProcessState
from monarch_slurm.worker.preload.record import (
    ANY_VARIABLE,
    CHANGING_VARIABLES,
    Change,
    Conditions,
    ListEdit,
    RecordedImport,
)


@dataclass
class _Import:
    """An import that was made ahead of time, and all that it did."""

    conditions: Conditions
    read: set[str]
    loaded: dict[str, Any] = field(default_factory=dict)
    globals: list[GlobalChange] = field(default_factory=list)
    """Its changes to earlier modules through which its own could be reached while hidden."""
    change: Change | None = None
    uses_random: bool = False
    filters: ListEdit[Any] = field(default_factory=ListEdit)
    log_levels: dict[logging.Logger, int] = field(default_factory=dict)
    output: dict[int, bytes] = field(default_factory=dict)
    warned: list[tuple[Any, ...]] = field(default_factory=list)

    def difference(self, now: Conditions) -> str | None:
        """An import that reads any variable may also have made native code read others."""
        by_name = self.conditions.difference(now, self.read & CHANGING_VARIABLES)
        return by_name or (self.conditions.difference(now) if self.read else None)

    def hide(self) -> None:
        for change in self.globals:
            change.set_to(change.old)
        for name in self.loaded:
            self.loaded[name] = sys.modules.pop(name, self.loaded[name])

    def reveal(self) -> None:
        for name, module in self.loaded.items():
            sys.modules.setdefault(name, module)
        for change in self.globals:
            change.set_to(change.new)
        assert self.change
        self.change.apply()
        for logger, level in self.log_levels.items():
            logger.disabled = False  # `dictConfig` disables the loggers that exist already
            if level and level != logger.level:
                logger.setLevel(level)
        for descriptor, data in self.output.items():
            with open(descriptor, "wb", closefd=False) as stream:
                stream.write(data)
        for message, category, file, line in self.warned:
            homes = (name for name, own in self.loaded.items() if modules.file_of(own) == file)
            warnings.warn_explicit(message, category, file, line, next(homes, file))
        self.filters.apply(warnings.filters)  # type: ignore[arg-type]


class PreloadedImports:
    """The imports that a standby has made. `in` tells whether a module is still hidden."""

    def __init__(self, start: Change) -> None:
        """Put this process under the conditions of the script's first line."""
        self.problem: str | None = None
        """Why this process must not run the script."""
        self.main = ModuleType("__main__")
        """The module that the script is to run in. Packages such as dill keep a reference to it."""
        self._own_main, sys.modules["__main__"] = sys.modules["__main__"], self.main
        self._own, self._filters = Conditions.current(), [*warnings.filters]
        self._imports: list[_Import] = []
        self._hidden: dict[str, int] = {}
        self._revealed = 0
        self._lock = threading.RLock()
        self._watch = GlobalsWatch()
        self._watch.take_new_names()
        sys.path.clear()
        start.apply()
        self._start, self._unseeded = Conditions.current(), random.getstate()

    def __contains__(self, module: str) -> bool:
        return self._hidden.get(module, -1) >= self._revealed

    def add(self, recorded: RecordedImport) -> None:
        """Make the next import."""
        if self.problem:
            return
        try:
            recorded.change.apply()
            self._imports.append(self._import(recorded.module, {*recorded.read}))
        except BaseException as error:
            self.problem = f"importing {recorded.module} ahead of time raised {error!r}"

    def hide(self) -> None:
        """Make this process look as if it had imported nothing."""
        for index, made in reversed([*enumerate(self._imports)]):
            made.hide()
            self._hidden |= dict.fromkeys(made.loaded, index)
        Change.between(Conditions.current(), self._own).apply()
        warnings.filters[:] = self._filters  # type: ignore[index]
        sys.modules["__main__"] = self._own_main
        importlib.invalidate_caches()

    def difference_at_start(self) -> str | None:
        """Say what is already known to be wrong, just before the script's first line."""
        now, self._unseeded = Conditions.current(), random.getstate()
        if self.problem:
            return self.problem
        if changed := self._start.difference(now):
            return f"{changed} is not as it was when the imports were recorded"
        read = CHANGING_VARIABLES & {name for made in self._imports for name in made.read}
        if changed := self._start.difference(now, {*read}):
            return f"an import reads {changed}, which has changed"
        return None

    def difference(self, module: str) -> str | None:
        """Say how the conditions differ from those of a hidden module's import."""
        now = Conditions.current()
        for made in self._imports[self._revealed : self._hidden[module] + 1]:
            if changed := made.difference(now):
                return f"{changed} is not as it was then"
            if made.uses_random and random.getstate() != self._unseeded:
                return "it uses Python's random numbers, which the script may have seeded"
            assert made.change
            now = made.change.applied_to(now)
        return None

    def reveal(self, module: str) -> set[str]:
        """Reveal a module's import and those before it, and return the variables that they read."""
        read: set[str] = set()
        with self._lock:
            while module in self:
                made = self._imports[self._revealed]
                read |= made.read
                try:
                    made.reveal()
                finally:
                    self._revealed += 1
        return read

    def _import(self, module: str, read: set[str]) -> _Import:
        made, filters = _Import(Conditions.current(), read), [*warnings.filters]
        loggers, state = {*logging.root.manager.loggerDict.values()}, ProcessState()
        self.main.__file__ = sys.argv[0]
        with _noting_output(made.output), _noting_warnings(made.warned):
            importlib.import_module(module)
        after = Conditions.current()
        made.change = Change.between(made.conditions, after)
        made.uses_random = state.has_drawn_random_numbers()
        made.filters = ListEdit.between(filters, [*warnings.filters])
        for logger in {*logging.root.manager.loggerDict.values()} - loggers:
            if isinstance(logger, logging.Logger):
                made.log_levels[logger] = logger.level
        changes, names = self._watch.take_changes(), self._watch.take_new_names()
        made.globals = [
            change
            for change in changes
            if change.replaces_code
            or (change.is_submodule and not modules.is_standard(change.module))
            or change.is_lazy_attribute
        ]
        made.loaded = {name: sys.modules[name] for name in names if not modules.is_standard(name)}
        files = map(modules.file_of, made.loaded.values())
        if any(file.endswith(tuple(EXTENSION_SUFFIXES)) for file in files):
            made.read.add(ANY_VARIABLE)
        if own := modules.first_of_the_users(names, {*after.path} - {*made.conditions.path}):
            self.problem = f"importing {module} ahead of time imported {own} too"
        # The script may have done the same before the recorded import, which then did nothing.
        if deed := state.what_changed():
            self.problem = f"{module} cannot be imported ahead of time, because it {deed}"
        return made


@contextlib.contextmanager
def _noting_output(output: dict[int, bytes]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        files = {n: stack.enter_context(open(memfd_create("output"), "rb")) for n in (1, 2)}
        for descriptor, file in files.items():
            stack.callback(os.close, original := os.dup(descriptor))
            stack.callback(os.dup2, original, descriptor)
            os.dup2(file.fileno(), descriptor)
        yield
        for descriptor, file in files.items():
            file.seek(0)
            if data := file.read():
                output[descriptor] = data


@contextlib.contextmanager
def _noting_warnings(warned: list[tuple[Any, ...]]) -> Iterator[None]:
    """Hold warnings back, since the script may have turned them off by the time it imports."""
    plain_show, is_noting = warnings.showwarning, True

    def show(*warning: Any, **more: Any) -> None:
        if is_noting:
            warned.append(warning[:4])
        else:
            plain_show(*warning, **more)

    warnings.showwarning = show
    try:
        yield
    finally:
        is_noting = False
        if warnings.showwarning is show:
            warnings.showwarning = plain_show
