"""The first process in a container: it takes the node's variables, and becomes the agent.

It runs on the image's Python, which may lack anything, so it imports only the standard library.
"""

import importlib.util
import os
import re
import shutil
import sys
import sysconfig
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monarch_slurm.slurm import between
from monarch_slurm.slurm.fallbacks import with_fallbacks

PACKAGE_HOME = "/.monarch-slurm"
"""In a container, the folder from which the launcher's copy of this package is imported."""

LACKS_PACKAGES = 69
"""The exit status of an agent whose image cannot run it."""

FALLBACK_HOME = f"{PACKAGE_HOME}/.fallback"
"""In a container, the folder under which the launcher's copies of our dependencies are bound."""

_NEEDED = ("torch", "numpy", "cloudpickle", "omegaconf", "psutil", "tensorboard", "yaml")


def enter(address: str, python: str, *agent: str) -> None:
    welcome = _await_go_between(address)
    environment = inner_environment(os.environ, welcome) | {between.PROXY_VARIABLE: address}
    # Without --cleanenv, the runtime may have passed on the user's PYTHONPATH from the host.
    of_host = _split(welcome["python_path"])
    of_image = [part for part in _split(os.getenv("PYTHONPATH")) if part not in of_host]
    default_python = shutil.which("python3") or ""
    code = f"import sys; from {__name__} import {start_agent.__name__} as main; main(*sys.argv[1:])"
    arguments = [python, "-c", code, _joined(*of_image), default_python, *agent]
    os.execvpe(python, arguments, environment)


def start_agent(of_image: str, default_python: str, *agent: str) -> None:
    """Completes PYTHONPATH on the agent's interpreter, which `slurm.node_setup` may have chosen."""
    search_path = _split(os.environ["PYTHONPATH"])
    is_default = os.path.dirname(default_python) == os.path.dirname(sys.executable)
    if of_image and sys.prefix != sys.base_prefix and not is_default:
        search_path = with_venv_first(search_path, _split(of_image), _venv_folders())
    search_path = with_fallbacks(search_path, FALLBACK_HOME, os.environ)
    sys.stdout.flush()
    environment = os.environ | {"PYTHONPATH": _joined(*search_path)}
    os.execve(sys.executable, [sys.executable, *agent], environment)


def with_venv_first(search_path: list[str], of_image: list[str], of_venv: list[str]) -> list[str]:
    """The image's folders stay, as they may hold torch, unless they are for another Python."""
    other_python = re.compile(rf"/python3\.(?!{sys.version_info.minor}\b)\d+(/|$)")
    ours = [part for part in search_path if part not in of_image]
    theirs = [part for part in search_path if part in of_image and not other_python.search(part)]
    return list(dict.fromkeys([*ours, *of_venv, *theirs]))


def _venv_folders() -> list[str]:
    """Its site-packages, and the folders that the .pth files there name."""
    packages = Path(sysconfig.get_path("purelib"))
    files = sorted(packages.glob("*.pth"))
    lines = [os.fsdecode(line) for file in files for line in file.read_bytes().splitlines()]
    named = [os.path.normpath(packages / line) for line in lines]
    return [str(packages), *(folder for folder in named if folder in sys.path)]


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


def worker_python_path(inherited: str, wanted: str | None) -> str:
    """Adds `env.PYTHONPATH` to the agent's, without which a worker might not find torch or us."""
    ours = [part for part in _split(inherited) if part.startswith(PACKAGE_HOME)] or [PACKAGE_HOME]
    return _joined(*dict.fromkeys([*ours, *_split(wanted), *_split(inherited)]))


def _split(search_path: str | None) -> list[str]:
    return [part for part in (search_path or "").split(":") if part]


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
