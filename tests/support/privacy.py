"""Plants secrets in a recipe, and looks for them in the files that other users can read."""

import json
import os
from pathlib import Path

MARK = "hush4711"
"""Every planted secret contains this."""

LEAKY_SCRIPT = """\
import os, sys
quoted = f"{sys.argv[1:]} {os.environ['NCCL_KEPT']} {os.environ['TYPED']} {os.getenv('SET_UP')}"
print(quoted)
raise RuntimeError(f"cannot use {quoted}")
"""


def plant_secrets(experiment):
    """In the recipe file and in an override, for a script that prints them and then fails."""
    (experiment.folder / "leaky.py").write_text(LEAKY_SCRIPT)
    recipe = {
        "run": {"script": "leaky.py", "args": [f"--token={MARK}-argument", "--verbose"]},
        "env": {"NCCL_KEPT": f"{MARK}-file"},
        "slurm": {"setup": [f"export SET_UP={MARK}-setup"]},
        "cluster": {"device": "cpu", "nodes": 1, "procs_per_node": 1},
        "recovery": {"max_restarts": 0, "max_requeues": 0},
    }
    experiment.recipe = experiment.folder / "recipe.yaml"
    experiment.recipe.touch(mode=0o600)
    experiment.recipe.write_text(json.dumps(recipe))
    experiment.overrides = [f"run.dir={experiment.dir}", f"env.TYPED={MARK}-override"]
    experiment.env["XDG_STATE_HOME"] = str(experiment.folder / "state")


def leaks_in(folder):
    """The paths below a folder whose name or content shows a secret to the group or to others."""
    found = []
    for path in Path(folder).iterdir():
        is_open = not path.is_symlink() and path.stat().st_mode & 0o077
        if MARK in path.name or (is_open and path.is_file() and MARK.encode() in path.read_bytes()):
            found.append(os.fspath(path))
        elif is_open and path.is_dir():
            found += leaks_in(path)
    return found
