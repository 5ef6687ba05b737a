"""The versions of a node's software, read from files without importing torch or touching a GPU."""

import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.parallel_dims import requested_gpus
from monarch_slurm.recipe.schema import Recipe

INSTALL_ROCM_TORCH = (
    "Install a ROCm build of torch (`make setup TORCH=rocm`), or point slurm.python or "
    "slurm.container at one."
)
OLDEST_TORCH = (2, 10)
"""This matches the lower bound in pyproject.toml."""

_FIND_TORCH = "import importlib.util as u; print(u.find_spec('torch').origin)"
_PYTHON_SECONDS = 5


@dataclass(frozen=True)
class TorchBuild:
    """The version of torch, and those of the GPU runtimes that it was built for."""

    version: str
    hip: str | None = None
    rocm: str | None = None
    cuda: str | None = None
    xpu: str | None = None

    @property
    def is_cpu_only(self) -> bool:
        return not (self.hip or self.cuda or self.xpu)


def torch_build(python: str | None = None) -> TorchBuild | None:
    """Returns the torch of `python`, or ours. None if there is none, or `python` does not run."""
    try:
        if python in (None, sys.executable):
            spec = importlib.util.find_spec("torch")
            origin = spec.origin if spec else None
        else:
            command = [str(python), "-c", _FIND_TORCH]
            origin = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_PYTHON_SECONDS,
                check=True,
            ).stdout.splitlines()[-1]
        text = Path(origin).with_name("version.py").read_text() if origin else ""
    except (OSError, ValueError, IndexError, subprocess.SubprocessError):
        return None
    values = dict(re.findall(r"""^(\w+)[^=\n]*= *['"]([^'"]+)['"]""", text, re.MULTILINE))
    if "__version__" not in values:
        return None
    return TorchBuild(values["__version__"], *map(values.get, ("hip", "rocm", "cuda", "xpu")))


def require_supported_torch(python: str | None = None) -> None:
    """Refuses a torch that is too old, which a module or an image may bring in spite of pip."""
    build = torch_build(python)
    if build and tuple(map(int, re.findall(r"\d+", build.version)[:2])) < OLDEST_TORCH:
        raise InputError(
            f"{python or sys.executable} has torch {build.version}, and torch "
            f"{'.'.join(map(str, OLDEST_TORCH))} or later is needed. Use another environment, "
            "or name one in slurm.python or slurm.container."
        )


def read_versions(recipe: Recipe) -> dict[str, str | None]:
    """Returns versions by name, None where unknown. RCCL's is known only once torch is loaded."""
    build = torch_build()
    return {
        "python": platform.python_version(),
        "torch": build.version if build else None,
        "rocm": (build.rocm or build.hip) if build else None,
        "hip": build.hip if build else None,
        "rccl": _rccl_version() if build and build.hip else None,
        "amdgpu": _driver_version(Path(recipe.cluster.sysfs)),
        "kernel": os.uname().release,
        "monarch-slurm": _own_version(),
    }


def cpu_only_torch_problem(recipe: Recipe) -> str | None:
    """Returns an explanation if the recipe asks for GPUs that the job's torch cannot use."""
    slurm = recipe.slurm
    if slurm.container or recipe.cluster.device == "cpu" or not _asks_for_gpus(recipe):
        return None
    python = slurm.python or sys.executable
    # The set-up lines may change which interpreter a bare name means.
    if os.sep not in python and (slurm.setup or not shutil.which(python)):
        return None
    build = torch_build(python)
    if build is None or not build.is_cpu_only:
        return None
    return (
        f"the job asks for GPUs, but the torch of {python} ({build.version}) is a CPU-only build. "
        f"{INSTALL_ROCM_TORCH}"
    )


def _asks_for_gpus(recipe: Recipe) -> bool:
    extra = recipe.slurm.extra_options
    by_option = any(name.startswith("gpus") and value for name, value in extra.items())
    by_gres = "gpu" in str(extra.get("gres"))
    return recipe.cluster.device == "gpu" or bool(requested_gpus(recipe)) or by_option or by_gres


def _rccl_version() -> str | None:
    """Asks torch, if it is loaded. It often bundles its own RCCL, so installed files mislead."""
    with contextlib.suppress(KeyError, AttributeError, RuntimeError):
        return ".".join(map(str, sys.modules["torch"].cuda.nccl.version()))
    return None


def _driver_version(sysfs: Path) -> str | None:
    """Returns the version of AMD's packaged driver, or "in-kernel" for the kernel's own."""
    module = sysfs / "module/amdgpu"
    try:
        return (module / "version").read_text().strip() or None
    except (OSError, ValueError):
        return "in-kernel" if os.path.isdir(module) else None


def _own_version() -> str | None:
    try:
        return importlib.metadata.version("monarch-slurm")
    except importlib.metadata.PackageNotFoundError:
        return None
