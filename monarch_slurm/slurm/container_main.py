"""The first process in a container: it fetches the node's variables, and execs the agent.

It runs on the image's Python, which may lack anything, so it imports only the standard library. The
launcher's copies of our small dependencies are bound in, and used where the image has none.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monarch_slurm.slurm import command_proxy

PACKAGE_HOME = "/.monarch-slurm"
"""In a container, the folder from which the launcher's copy of this package is imported."""

LACKS_PACKAGES = 69
"""The exit status of an agent whose image cannot run it."""

FALLBACK_HOME = f"{PACKAGE_HOME}/.fallback"
"""In a container, the folder under which the launcher's copies of our dependencies are bound."""

_NEEDED = ("torch", "numpy", "cloudpickle", "omegaconf", "psutil", "tensorboard", "yaml")


@dataclass(frozen=True)
class Dependency:
    """A package of which the launcher's copy can stand in for the image's."""

    distribution: str
    module: str
    oldest: tuple[int, ...]
    """This matches the lower bound in pyproject.toml."""
    companions: tuple[str, ...] = ()
    """Modules that are bound with it, because it works with only one version of them."""


# Each is listed after those that it imports. Two have compiled parts, but work on another Python:
# PyYAML falls back to pure Python, and psutil's wheels use the stable ABI.
DEPENDENCIES = (
    Dependency("pyyaml", "yaml", (6,)),
    Dependency("omegaconf", "omegaconf", (2, 3), companions=("antlr4",)),
    Dependency("cloudpickle", "cloudpickle", (3,)),
    Dependency("psutil", "psutil", (5, 9)),
)


def enter(address: str, python: str, *agent: str) -> None:
    """Fetches the node's variables from the proxy at `address`, and restarts `python` with them."""
    greeting = _await_proxy(address)
    environment = inner_environment(os.environ, greeting) | {command_proxy.PROXY_VARIABLE: address}
    # Without --cleanenv, the runtime may have passed on the user's PYTHONPATH from the host.
    host_path = _split(greeting["python_path"])
    image_path = [part for part in _split(os.getenv("PYTHONPATH")) if part not in host_path]
    default_python = shutil.which("python3") or ""
    code = f"import sys; from {__name__} import {start_agent.__name__} as main; main(*sys.argv[1:])"
    arguments = [python, "-c", code, _joined(*image_path), default_python, *agent]
    os.execvpe(python, arguments, environment)


def start_agent(image_path: str, default_python: str, *agent: str) -> None:
    """Completes PYTHONPATH on the agent's interpreter, which `slurm.node_setup` may have chosen."""
    search_path = _split(os.environ["PYTHONPATH"])
    is_default = os.path.dirname(default_python) == os.path.dirname(sys.executable)
    if image_path and sys.prefix != sys.base_prefix and not is_default:
        search_path = with_venv_first(search_path, _split(image_path), _venv_folders())
    search_path = with_fallbacks(search_path, FALLBACK_HOME, os.environ)
    sys.stdout.flush()
    environment = os.environ | {"PYTHONPATH": _joined(*search_path)}
    os.execve(sys.executable, [sys.executable, *agent], environment)


def with_venv_first(
    search_path: list[str], image_path: list[str], venv_path: list[str]
) -> list[str]:
    """Puts a venv ahead of the image's folders, and drops those of another Python version."""
    other_python = re.compile(rf"/python3\.(?!{sys.version_info.minor}\b)\d+(/|$)")
    ours = [part for part in search_path if part not in image_path]
    theirs = [part for part in search_path if part in image_path and not other_python.search(part)]
    return list(dict.fromkeys([*ours, *venv_path, *theirs]))


def _venv_folders() -> list[str]:
    """Returns this venv's site-packages, and the folders that the .pth files there name."""
    packages = Path(sysconfig.get_path("purelib"))
    files = sorted(packages.glob("*.pth"))
    lines = [os.fsdecode(line) for file in files for line in file.read_bytes().splitlines()]
    named = [os.path.normpath(packages / line) for line in lines]
    return [str(packages), *(folder for folder in named if folder in sys.path)]


def missing_packages() -> list[str]:
    """Returns the packages that an agent needs and this interpreter lacks."""
    return [name for name in _NEEDED if not importlib.util.find_spec(name)]


def inner_environment(image: Mapping[str, str], greeting: Mapping[str, Any]) -> dict[str, str]:
    """Adds the job's and set-up's variables to the image's. Search paths gain only new entries."""
    merged = greeting["job"] | dict(image)
    for name, (before, after) in greeting["exported"].items():
        if after is not None and name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH"):
            added = [part for part in after.split(":") if part not in (before or "").split(":")]
            after = _joined(*added, image.get(name))
        merged[name] = after
    merged["PYTHONPATH"] = _joined(PACKAGE_HOME, merged.get("PYTHONPATH"))
    return {name: value for name, value in merged.items() if value is not None}


def worker_python_path(inherited: str, wanted: str | None) -> str:
    """Merges `env.PYTHONPATH` with the agent's, which workers need to find torch and our code."""
    ours = [part for part in _split(inherited) if part.startswith(PACKAGE_HOME)] or [PACKAGE_HOME]
    return _joined(*dict.fromkeys([*ours, *_split(wanted), *_split(inherited)]))


def _split(search_path: str | None) -> list[str]:
    return [part for part in (search_path or "").split(":") if part]


def _joined(*paths: str | None) -> str:
    return ":".join(filter(None, paths))


def _await_proxy(address: str) -> dict[str, Any]:
    """Waits for the proxy. Under Pyxis it is in another step, which may still be running set-up."""
    deadline = time.monotonic() + 3600
    while True:
        try:
            return command_proxy.greet(address)
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                sys.exit("The Slurm proxy outside the container has not started in an hour.")
            time.sleep(0.2)


def fallback_mounts(home: str) -> Iterator[str]:
    """Runs on the host, and yields `SOURCE:TARGET` for each folder to bind under `home`."""
    for dependency in DEPENDENCIES:
        for source in _folders_of(dependency):
            if not re.search("[,:]", str(source)):  # runtimes split paths at these
                yield f"{source}:{home}/{dependency.module}/{source.name}"


def _folders_of(dependency: Dependency) -> Iterator[Path]:
    """Yields the package's folders, and its metadata, from which others read its version."""
    for module in (dependency.module, *dependency.companions):
        spec = importlib.util.find_spec(module)
        if spec and spec.origin:
            yield (package := Path(spec.origin).parent)
            if module == dependency.module:
                for folder in package.parent.glob("*.dist-info"):
                    if folder.name.lower().startswith(f"{dependency.distribution}-"):
                        yield folder


def with_fallbacks(search_path: list[str], home: str, environment: Mapping[str, str]) -> list[str]:
    """Runs in the image, and puts the needed folders under `home` in front of `search_path`."""
    for dependency in DEPENDENCIES:
        extended = [f"{home}/{dependency.module}", *search_path]
        if not _is_usable(dependency, search_path, environment) and _is_usable(
            dependency, extended, environment
        ):
            print(f"Using the launcher's {dependency.distribution}, as the image has none to use.")
            search_path = extended
    return search_path


def _is_usable(
    dependency: Dependency, search_path: list[str], environment: Mapping[str, str]
) -> bool:
    """Tries the import, as only that shows a clash such as OmegaConf 2.3 with a newer antlr4."""
    probe = subprocess.run(
        [sys.executable, "-c", f"import {dependency.module} as m; print(m.__version__)"],
        env={**environment, "PYTHONPATH": os.pathsep.join(search_path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    version = tuple(map(int, re.findall(rb"\d+", probe.stdout)))
    return probe.returncode == 0 and version >= dependency.oldest
