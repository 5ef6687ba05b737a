"""The plan for one node: each worker's GPU, cores and threads. It reads and changes nothing."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from monarch_slurm.node.cores import Cpus, physical_cores, share_cores
from monarch_slurm.node.ordering import order_devices
from monarch_slurm.recipe.layout import Layout
from monarch_slurm.rocm.machine import Device, Machine
from monarch_slurm.rocm.sysfs import format_cpus

_CORES_FOR_A_GPU = 4
"""For the step, RCCL's proxy, the loader and the saver. With fewer, far cores are worth having."""


@dataclass(frozen=True, kw_only=True)
class Seat:
    """One worker's place on its node. None stands for unknown."""

    device: int | None = None
    """torch's index. It is planned for a run on CPUs too."""
    pci: str | None = None
    cores: Cpus = ()
    """The CPUs that it is bound to. Empty if it is left free."""
    numa_node: int | None = None
    """That of its GPU."""
    prefers_memory: bool = False
    """Whether it takes its memory from there first."""
    nic: str | None = None
    threads: int = 1
    warning: str | None = None

    def __str__(self) -> str:
        facts = {
            "GPU": self.device,
            "PCI": self.pci,
            "NUMA node": self.numa_node,
            "NIC": self.nic,
            "CPUs": format_cpus(self.cores) or "not bound",
        }
        return ", ".join(f"{name} {fact}" for name, fact in facts.items() if fact is not None)


def place(
    machine: Machine,
    devices: Sequence[Device],
    count: int,
    layout: Layout | None,
    allowed: Set[int],
    *,
    threads: int | None = None,
    masks: Sequence[Cpus] = (),
    on_gpus: bool = True,
    binds: bool = True,
) -> list[Seat]:
    """A seat for each of `count` local ranks, among the granted `devices` and the `allowed` CPUs.

    The devices keep their order without a layout, and with `masks`, since a site writes those
    for rank n on GPU n. `threads` is by default the number of cores in the smallest seat.
    """
    order: Sequence[int] = range(min(count, len(devices)))
    if layout and not masks and count <= len(devices):
        order = order_devices(devices, count, layout)
    gpus: list[Device | None] = [devices[index] for index in order]
    gpus += [None] * (count - len(gpus))
    cores = physical_cores(machine, allowed)
    shares = _choose_cores(machine, gpus, cores, threads, on_gpus)
    warning = None
    if outside := [rank for rank, mask in enumerate(masks) if allowed.isdisjoint(mask)]:
        warning = (
            f"cluster.cpu_masks is not used: the job has CPUs {format_cpus(allowed)}, and none of "
            f"them is in the mask of local rank {outside[0]}. Such masks need whole nodes."
        )
    elif masks:
        shares = [tuple(cpu for cpu in mask if cpu in allowed) for mask in masks]
    fewest = min(sum(not {*share}.isdisjoint(core) for core in cores) for share in shares)
    threads = threads or max(min(fewest, len(cores) // count), 1)
    return [
        Seat(
            device=order[slot] if gpu else None,
            pci=gpu.pci if gpu else None,
            cores=share if binds else (),
            numa_node=gpu.numa_node if gpu else None,
            prefers_memory=binds and on_gpus and gpu is not None and gpu.numa_node is not None,
            nic=gpu.nic if gpu else None,
            threads=threads,
            warning=warning if binds else None,
        )
        for slot, (gpu, share) in enumerate(zip(gpus, shares, strict=True))
    ]


def _choose_cores(
    machine: Machine,
    gpus: list[Device | None],
    cores: list[Cpus],
    threads: int | None,
    on_gpus: bool,
) -> list[Cpus]:
    least = max(_CORES_FOR_A_GPU, threads or 0) if on_gpus else len(cores)
    shares = share_cores(machine, gpus, cores, least)
    cpus: list[Cpus] = [(cpu,) for core in cores for cpu in core]
    is_short = len(cores) < len(gpus) or min(map(len, shares)) < (threads or 1)
    if is_short and len(cpus) >= (threads or 1) * len(gpus):  # enough, once siblings part
        return share_cores(machine, gpus, cpus, threads or 1)
    return shares
