"""The first process in a container: it takes the node's variables, and becomes the agent.

It runs on the image's Python, which may lack anything, so it imports only the standard library.
"""

import importlib.util
import os
import sys
import time
from collections.abc import Mapping
from typing import Any

from monarch_slurm.slurm import between

PACKAGE_HOME = "/.monarch-slurm"
"""In a container, the folder that holds the launcher's copy of this package and nothing else."""

LACKS_PACKAGES = 69
"""The exit status of an agent whose image cannot run it."""

_NEEDED = ("torch", "numpy", "cloudpickle", "omegaconf", "psutil", "tensorboard", "tqdm", "yaml")


def enter(address: str, python: str, *agent: str) -> None:
    welcome = _await_go_between(address)
    environment = inner_environment(os.environ, welcome) | {between.ADDRESS: address}
    os.execvpe(python, [python, *agent], environment)


def missing_packages() -> list[str]:
    """Ask in the agent, whose interpreter may be another than the one that entered."""
    return [name for name in _NEEDED if not importlib.util.find_spec(name)]


def inner_environment(image: Mapping[str, str], welcome: Mapping[str, Any]) -> dict[str, str]:
    """A search path that the set-up has extended keeps the image's folders, and not the host's."""
    merged = welcome["job"] | dict(image)
    for name, (before, after) in welcome["exported"].items():
        if after is not None and name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH"):
            added = [part for part in after.split(":") if part not in (before or "").split(":")]
            after = _joined(*added, image.get(name))
        merged[name] = after
    merged["PYTHONPATH"] = _joined(PACKAGE_HOME, merged.get("PYTHONPATH"))
    return {name: value for name, value in merged.items() if value is not None}


def _joined(*paths: str | None) -> str:
    return ":".join(filter(None, paths))


def _await_go_between(address: str) -> dict[str, Any]:
    """Under Pyxis it is in another step, which may still be setting the node up."""
    deadline = time.monotonic() + 3600
    while True:
        try:
            return between.greet(address)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                sys.exit("The go-between outside the container has not started in an hour.")
            time.sleep(0.2)
