"""Builds the simulation for this interpreter's torch, once, into a cache folder.

The folder goes first on PYTHONPATH, and holds:

    torch/__init__.py    stands in front of the real package, and calls `simulated_torch.load`
    torch/version.py     the real one, changed to describe a GPU build
    simulated_torch.py   a copy of the module of that name
    device.so, python_path.so
"""

import fcntl
import hashlib
import importlib.machinery
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).parent
CACHE = SOURCES.parents[2] / ".cache/simulated-gpu"


class UnavailableError(Exception):
    """This machine lacks something that the simulation needs."""


def build():
    """Returns the folder. Several processes may call this at once."""
    torch = _installed_torch()
    version = (torch / "version.py").read_text()
    if re.search(r"^(cuda|hip|xpu)\b.*= *['\"]", version, re.MULTILINE):
        raise UnavailableError(f"the simulation needs a CPU build of torch, and {torch} is not one")
    names = ["building.py", "device.cpp", "python_path.cpp", "simulated_torch.py"]
    inputs = [str(torch), version, *((SOURCES / name).read_text() for name in names)]
    folder = CACHE / hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:16]
    if re.search(r"[\s:]", str(folder)):
        raise UnavailableError(f"LD_PRELOAD cannot name a path with a space or a colon: {folder}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            _fill(folder, torch, version)
            (folder / "complete").touch()
    return folder


def _installed_torch():
    """The real package's folder, also when this process is itself in a simulation."""
    path = [entry for entry in sys.path if entry != os.environ.get("SIMULATED_GPU_FOLDER")]
    return Path(importlib.machinery.PathFinder.find_spec("torch", path).origin).parent


def _fill(folder, torch, version):
    if not shutil.which("g++"):
        raise UnavailableError("the simulation needs g++, which is not on PATH")
    # A wheel has its headers beside its libraries. So has conda, but both are outside the package.
    libraries = (torch / "lib/libc10.so").resolve().parent
    options = [f"-I{libraries.parent / 'include'}", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    _compile("device", folder, *options, "-lc10", "-ltorch_cpu")
    _compile("python_path", folder)
    shutil.copy(SOURCES / "simulated_torch.py", folder)
    (folder / "torch").mkdir(exist_ok=True)
    (folder / "torch/__init__.py").write_text(
        f"__import__('simulated_torch').load({str(torch)!r})\n"
    )
    (folder / "torch/version.py").write_text(f"{version}\ncuda = 'simulated'\n")


def _compile(name, folder, *options):
    command = ["g++", "-std=c++20", "-shared", "-fPIC", SOURCES / f"{name}.cpp", *options]
    subprocess.run([*command, "-o", folder / f"{name}.so"], check=True)
