"""Runs a file, a module or a function in this process, as `python` would."""

import builtins
import importlib
import importlib.machinery
import inspect
import runpy
import sys
import types
from collections.abc import Sequence
from pathlib import Path

from monarch_slurm.recipe.entry import Entry

__tracebackhide__ = True


def run_entry(entry: Entry, args: Sequence[str], *function_arguments: object) -> None:
    sys.argv = [entry.source, *args]
    if entry.function:
        module = entry.import_source()
        if inspect.iscoroutine(result := getattr(module, entry.function)(*function_arguments)):
            import asyncio

            asyncio.run(result)
        return
    entry.extend_import_path()
    # Not runpy.run_path, whose `__main__` is gone before exit hooks and other threads are done.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if entry.is_file:
        main.__file__ = entry.source
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", entry.source)
        exec(compile(Path(entry.source).read_bytes(), entry.source, "exec"), vars(main))
    else:
        runpy._run_module_as_main(entry.source)  # type: ignore[attr-defined]
