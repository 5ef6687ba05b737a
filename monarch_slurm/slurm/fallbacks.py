"""The launcher's copies of our small dependencies, for an image that has no usable one.

Each is bound into a folder of its own, which joins PYTHONPATH only if the image needs it. This
module also runs on the image's Python, so it imports only the standard library.
"""

import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Dependency:
    distribution: str
    module: str
    oldest: tuple[int, ...]
    """The lower bound in pyproject.toml."""
    companions: tuple[str, ...] = ()
    """Modules that are bound with it, because it works with only one version of them."""


# Each comes after those that it imports. Two have compiled parts, but work on another Python:
# PyYAML does without its own, and psutil's wheels use the stable ABI.
DEPENDENCIES = (
    Dependency("pyyaml", "yaml", (6,)),
    Dependency("omegaconf", "omegaconf", (2, 3), companions=("antlr4",)),
    Dependency("cloudpickle", "cloudpickle", (3,)),
    Dependency("psutil", "psutil", (5, 9)),
    Dependency("tqdm", "tqdm", (4, 66)),
)


def fallback_mounts(home: str) -> Iterator[str]:
    """On the host: `SOURCE:TARGET` for each folder to bind under `home`."""
    for dependency in DEPENDENCIES:
        for source in _folders_of(dependency):
            if not re.search("[,:]", str(source)):  # runtimes split their paths there
                yield f"{source}:{home}/{dependency.module}/{source.name}"


def _folders_of(dependency: Dependency) -> Iterator[Path]:
    """With the metadata, from which tqdm and transformers read its version."""
    for module in (dependency.module, *dependency.companions):
        spec = importlib.util.find_spec(module)
        if spec and spec.origin:
            yield (package := Path(spec.origin).parent)
            if module == dependency.module:
                for folder in package.parent.glob("*.dist-info"):
                    if folder.name.lower().startswith(f"{dependency.distribution}-"):
                        yield folder


def with_fallbacks(search_path: list[str], home: str, environment: Mapping[str, str]) -> list[str]:
    """In the image: `search_path`, after the folders under `home` that this Python needs."""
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
    """Only an import shows a broken package, such as OmegaConf 2.3 beside a newer antlr4."""
    probe = subprocess.run(
        [sys.executable, "-c", f"import {dependency.module} as m; print(m.__version__)"],
        env={**environment, "PYTHONPATH": os.pathsep.join(search_path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    version = tuple(map(int, re.findall(rb"\d+", probe.stdout)))
    return probe.returncode == 0 and version >= dependency.oldest
