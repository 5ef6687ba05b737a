"""Plants an exception in an agent, a controller or a template. `plant_crash` uses it.

CRASHES names a folder with a `crash.json`, which has these keys:

    process     the module that the process runs, such as `monarch_slurm.agent`
    module      the module in which the exception is raised
    function    `Class.method` or `function` in it; without one, importing the module raises
    node        only on this node; by default on all
    when        only once this file exists in the folder
    once        only in the first process that gets there
    on_signal   it is not raised in the module, but wherever SIGPWR finds the process
"""

import functools
import importlib.machinery
import json
import os
import runpy
import signal
import sys
from pathlib import Path


def plant(folder, plan):
    def crash():
        if "when" in plan and not (folder / plan["when"]).exists():
            return
        try:
            (folder / "crashed").touch(exist_ok=not plan.get("once"))
        except FileExistsError:
            return
        raise ZeroDivisionError(f"planted in process {os.getpid()}")

    class Loader(importlib.machinery.SourceFileLoader):
        def exec_module(self, module):
            if "function" not in plan:
                crash()
            super().exec_module(module)
            if "function" in plan:
                *path, name = plan["function"].split(".")
                owner = functools.reduce(getattr, path, module)
                real = getattr(owner, name)
                setattr(owner, name, lambda *args, **kwargs: crash() or real(*args, **kwargs))

    class Finder:
        @staticmethod
        def find_spec(name, path, target=None):
            if name != plan["module"]:
                return None
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            spec.loader = Loader(name, spec.origin)
            return spec

    if plan.get("on_signal"):
        signal.signal(signal.SIGPWR, lambda *_: crash())
    else:
        sys.meta_path.insert(0, Finder)


if "FAULTS" in os.environ:  # Python imports only the first sitecustomize on its path
    runpy.run_path(str(Path(__file__).parents[1] / "faults/sitecustomize.py"))
if "CRASHES" in os.environ:
    _folder = Path(os.environ["CRASHES"])
    _plan = json.loads((_folder / "crash.json").read_text())
    _node = os.environ.get("SLURM_PROCID") or sys.orig_argv[-2]
    if _plan["process"] in sys.orig_argv and str(_plan.get("node", _node)) == _node:
        plant(_folder, _plan)
