"""Reads the facts about a node that need no measuring. These functions run on that node."""

import contextlib
import os
import resource
from dataclasses import dataclass
from pathlib import Path

from monarch_slurm.actor import runtime
from monarch_slurm.node.checkup import directory_problem, kfd_problem
from monarch_slurm.node.versions import TorchBuild, read_versions, torch_build
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rundir import RunDir


@dataclass(frozen=True, kw_only=True)
class HostFacts:
    """What can be read on a node without starting its GPUs."""

    name: str
    versions: dict[str, str | None]
    build: TorchBuild | None = None
    granted_gpus: int = 0
    """How many GPUs Slurm has given the job on this node."""
    kfd_problem: str | None = None
    directory_problem: str | None = None
    free_memory: int | None = None
    locked_memory: int | None = None
    """The limit on locked memory in bytes, or None if there is none."""
    balances_numa: bool = False
    kernel_arguments: str | None = None
    fabric: str | None = None


@dataclass(frozen=True)
class GpuFacts:
    """What torch reports of a node's GPUs."""

    names: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    """Each GPU's gfx target. There are none on other makers' GPUs."""
    built_for: tuple[str, ...] = ()
    masks: str = ""


def survey_host(recipe: Recipe, directories: list[str]) -> HostFacts:
    """Read this node's facts. It runs in the node's agent."""
    from monarch_slurm.checkpoint.vault import free_bytes

    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    problems = (directory_problem(RunDir(directory)) for directory in directories)
    return HostFacts(
        name=runtime.current_runtime().host_name,
        versions=read_versions(recipe),
        build=torch_build(),
        granted_gpus=int(os.environ.get("SLURM_GPUS_ON_NODE") or 0),
        kfd_problem=kfd_problem(),
        directory_problem=next(filter(None, problems), None),
        free_memory=free_bytes(),
        locked_memory=None if locked == resource.RLIM_INFINITY else locked,
        balances_numa=_read(Path("/proc/sys/kernel/numa_balancing")) not in (None, "0"),
        kernel_arguments=_read(Path("/proc/cmdline")),
        fabric=find_fabric(Path(recipe.cluster.sysfs)),
    )


def survey_gpus() -> GpuFacts:
    """Ask torch about this node's GPUs. It needs its own process, which may abort or freeze."""
    import torch

    from monarch_slurm.node.counting import usable_gpu_count

    masks = " ".join(f"{n}={v}" for n, v in os.environ.items() if n.endswith("_VISIBLE_DEVICES"))
    devices = [*map(torch.cuda.get_device_properties, range(usable_gpu_count()))]
    targets = [device.gcnArchName.partition(":")[0] for device in devices if torch.version.hip]
    names = tuple(device.name for device in devices)
    return GpuFacts(names, tuple(targets), tuple(torch.cuda.get_arch_list()), masks)


def find_fabric(sysfs: Path) -> str | None:
    """Return the preset's name for the fast network that this node has an active card for."""
    if any(sysfs.glob("class/cxi/*")):
        return "slingshot"
    layers = {
        _read(port / "link_layer")
        for port in sysfs.glob("class/infiniband/*/ports/*")
        if "ACTIVE" in (_read(port / "state") or "")
    }
    return "infiniband" if "InfiniBand" in layers else "roce" if "Ethernet" in layers else None


def _read(path: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return path.read_text().strip()
    return None
