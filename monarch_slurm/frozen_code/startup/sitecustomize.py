"""Makes a `python` that the user's code has started adopt the run's frozen copy.

This folder is on that process's PYTHONPATH. The interpreter may be of any version, and may not have
monarch-slurm installed.
"""

import importlib
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "monarch_slurm.frozen_code."
_MODULES = ("files", "import_hooks", "hooks")


def _adopt(folder: str) -> None:
    import pathlib

    # These are loaded by path, in order, because a normal import would load all of monarch_slurm.
    modules = {}
    for name in _MODULES:
        path = os.path.join(os.path.dirname(_HERE), name + ".py")
        spec = importlib.util.spec_from_file_location(_PACKAGE + name, path)
        assert spec and spec.loader
        modules[name] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(modules[name])
    modules["hooks"].adopt(modules["files"].FrozenFiles(pathlib.Path(folder)))
    modules["import_hooks"].redirect_script(sys.argv[0])


def _run_next_sitecustomize() -> None:
    """Runs the environment's own sitecustomize module, which this one hides."""
    ours = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != _HERE]
    _folder = os.environ.get("MONARCH_SLURM_FROZEN_CODE", "")
    if sys.version_info >= (3, 11) and os.path.isdir(_folder):
        _adopt(_folder)
    _run_next_sitecustomize()
