"""The plan for one node: each worker's GPU, cores and threads.

Holds a process to its seat's cores and memory, as far as the kernel allows.
"""

import contextlib
import ctypes
import os
import platform
import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from monarch_slurm.node.cpu_cores import Cpus, parse_cpu_masks, physical_cores, share_cores
from monarch_slurm.node.gpu_order import order_devices
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.sysfs import MalformedError, format_cpus, numbered
from monarch_slurm.rocm.topology import Device, Machine, read_machine
from monarch_slurm.rocm.visibility import masked, worker_variables
from monarch_slurm.slurm.job import SlurmJob

_CORES_FOR_A_GPU = 4
"""For the step, RCCL's proxy, the loader and the saver. With fewer, far cores are worth having."""


@dataclass(frozen=True, kw_only=True)
class Placement:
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
    layout: ParallelDims | None,
    allowed: Set[int],
    *,
    threads: int | None = None,
    masks: Sequence[Cpus] = (),
    on_gpus: bool = True,
    binds: bool = True,
) -> list[Placement]:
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
        Placement(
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


def visible_gpus(recipe: Recipe) -> list[Device]:
    """The GPUs that this node's workers see, in torch's order. Empty if the tree is malformed."""
    machine, _ = _machine_at(recipe.cluster.sysfs)
    variables = worker_variables(os.environ, recipe.env)
    return [machine.gpus[index] for index in masked(machine, variables)]


def plan_placements(
    recipe: Recipe, count: int, layout: ParallelDims | None, gpus: int | None
) -> list[Placement]:
    cluster, variables = recipe.cluster, worker_variables(os.environ, recipe.env)
    machine, problem = _machine_at(cluster.sysfs)
    devices = visible_gpus(recipe)
    on_gpus = cluster.device != "cpu" and bool(devices if gpus is None else gpus)
    if on_gpus and machine.gpus and gpus not in (None, len(devices)):
        problem = (
            f"torch finds {gpus} GPU(s), but {cluster.sysfs} and the masks give {len(devices)}."
        )
        devices = []
    are_known = bool(devices)
    if not devices and (on_gpus or not machine.gpus):
        devices = [Device()] * (gpus or _count_by_masks(variables))
    masks, allowed = parse_cpu_masks(cluster.cpu_masks, count), os.sched_getaffinity(0)
    wants_binding = bool(masks or SlurmJob.from_environment() or (on_gpus and are_known))
    seats = place(
        machine,
        devices,
        count,
        layout if are_known else None,
        allowed,
        threads=cluster.threads_per_proc or _threads(variables, len(allowed), count, on_gpus),
        masks=masks,
        on_gpus=on_gpus,
        binds=cluster.bind == "on" or (cluster.bind == "auto" and wants_binding),
    )
    if not problem:
        return seats
    problem += " GPUs are used in their plain order, and cores are chosen without regard to them."
    return [replace(seat, warning=f"{problem} {seat.warning or ''}".strip()) for seat in seats]


def _threads(variables: Mapping[str, str], cpus: int, count: int, on_gpus: bool) -> int | None:
    """On CPUs the number decides the rounding, so it must not depend on the binding."""
    if asked := re.match(r"\s*([1-9][0-9]{0,5})", variables.get("OMP_NUM_THREADS", "")):
        return int(asked[1])
    cpus = min(cpus, int(variables.get("SLURM_CPUS_PER_TASK", cpus)))
    return None if on_gpus else max(cpus // count, 1)


def _count_by_masks(variables: Mapping[str, str]) -> int:
    """Without a tree, all that is known of the GPUs is how many the masks name."""
    named = {token.strip() for token in variables.get("ROCR_VISIBLE_DEVICES", "").split(",")}
    later = {name: mask for name, mask in variables.items() if name != "ROCR_VISIBLE_DEVICES"}
    count = sum(bool(re.fullmatch(r"(?i)[0-9]+|GPU-[0-9a-f]+", token)) for token in named)
    return len(masked(Machine(gpus=(Device(),) * count), later))


@cache
def _machine_at(sysfs: str) -> tuple[Machine, str | None]:
    """With what kept it from being read."""
    try:
        return read_machine(Path(sysfs)), None
    except MalformedError as error:
        return Machine(), str(error)


_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}  # libc has no wrapper
_MPOL_PREFERRED = 1
_MOST_NUMA_NODES = 1024


def bind(seat: Placement) -> None:
    """Every thread, since affinity is a thread's. Later threads and children inherit it."""
    if not seat.cores:
        return
    try:
        os.sched_setaffinity(0, seat.cores)
    except OSError as error:
        print(f"Warning: cannot bind to CPUs {format_cpus(seat.cores)}: {error.strerror}.")
        return
    bound: set[int] = set()
    while threads := numbered(Path("/proc/self/task")).keys() - bound:  # one may start another
        for thread in threads:
            with contextlib.suppress(OSError):  # it has ended
                os.sched_setaffinity(thread, seat.cores)
        bound |= threads
    prefer_memory(seat)


def prefer_memory(seat: Placement) -> None:
    """For this thread and those it starts. A full node spills over, and a refusal does no harm."""
    call, node = _SET_MEMPOLICY.get(platform.machine()), seat.numa_node
    if not (call and seat.prefers_memory and node is not None and node < _MOST_NUMA_NODES):
        return
    mask = (ctypes.c_uint64 * (_MOST_NUMA_NODES // 64))()
    mask[node // 64] = 1 << node % 64
    word = ctypes.c_long
    ctypes.CDLL(None).syscall(word(call), word(_MPOL_PREFERRED), mask, word(_MOST_NUMA_NODES + 1))
