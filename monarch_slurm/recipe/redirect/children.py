"""Passes the frozen copy on to a child `python`."""

import os
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from monarch_slurm.recipe.redirect.frozen_files import FrozenFiles
from monarch_slurm.recipe.redirect.monkeypatch import replace_method

VARIABLE = "MONARCH_SLURM_FROZEN_CODE"

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def with_frozen_code(environment: Mapping[Any, Any], code: FrozenFiles) -> dict[str, str]:
    """Returns the environment in which a `python` adopts the copy as it starts."""
    variables = without_frozen_code(environment)
    search_path = ":".join(filter(None, [_STARTUP, variables.get("PYTHONPATH")]))
    return variables | {VARIABLE: str(code.folder), "PYTHONPATH": search_path}


def without_frozen_code(environment: Mapping[Any, Any]) -> dict[str, str]:
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    variables.pop(VARIABLE, None)
    if _STARTUP in (parts := variables.get("PYTHONPATH", "").split(":")):
        del variables["PYTHONPATH"]
        if kept := [part for part in parts if part != _STARTUP]:
            variables["PYTHONPATH"] = ":".join(kept)
    return variables


def redirect_children() -> None:
    replace_method(subprocess.Popen, "__init__", _start)


def _start(original: Callable[..., None], child: Any, args: Any, *rest: Any, **more: Any) -> None:
    if (code := FrozenFiles.in_force()) and VARIABLE in os.environ:
        if more.get("env") is not None:
            more["env"] = with_frozen_code(more["env"], code)
        elif _STARTUP not in os.environ.get("PYTHONPATH", "") and not rest:
            more["env"] = with_frozen_code(os.environ, code)
    original(child, args, *rest, **more)
