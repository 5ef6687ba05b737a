"""Runs a file, a module or a function in this process, as `python` would."""

import builtins
import inspect
import os
import runpy
import sys
import types
from collections.abc import Sequence

from monarch_slurm.outage import wait_until_present
from monarch_slurm.recipe.entry import EntryPoint
from monarch_slurm.recipe.frozen import adopt_frozen_code
from monarch_slurm.rundir import RunDir

__tracebackhide__ = True


def run_entry(entry: EntryPoint, args: Sequence[str], *function_arguments: object) -> None:
    if directory := os.environ.get("MONARCH_SLURM_RUN_DIR"):
        wait_until_present(RunDir(directory))  # an absent one would seem to have no frozen code
        adopt_frozen_code(directory)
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
    sys.modules["__mp_main__"] = main  # its name in what a spawned child sends back
    vars(main)["__builtins__"] = builtins
    if entry.is_file:
        main.__file__ = entry.source
        main.__loader__ = loader = entry.loader("__main__")
        exec(loader.get_code("__main__"), vars(main))
    else:
        runpy._run_module_as_main(entry.source)  # type: ignore[attr-defined]
