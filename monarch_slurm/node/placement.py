"""Plans each worker's GPU, CPU cores and threads, and binds a worker to its cores and memory."""

import contextlib
import ctypes
import os
import platform
import re
import threading
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from monarch_slurm.errors import InputError
from monarch_slurm.node.gpu_order import order_devices
from monarch_slurm.recipe.parallel_dims import ParallelDims, requested_gpus
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.sysfs import MOST_CPUS, MalformedError, format_cpus, numbered, parse_cpus
from monarch_slurm.rocm.topology import Device, Machine, read_machine
from monarch_slurm.rocm.visibility import masked, worker_variables
from monarch_slurm.slurm.job import SlurmJob

T = TypeVar("T")
Cpus = tuple[int, ...]


def physical_cores(machine: Machine, allowed: Set[int]) -> list[Cpus]:
    """Returns each core's allowed CPUs, sorted by NUMA node, which CPU numbers may interleave."""
    known = {cpu for core in machine.cores for cpu in core}
    cores = [tuple(cpu for cpu in core if cpu in allowed) for core in machine.cores]
    cores += [(cpu,) for cpu in allowed - known]
    home = {cpu: number for number, cpus in machine.numa_cpus.items() for cpu in cpus}
    return sorted(filter(None, cores), key=lambda core: (home.get(core[0], 0), core))


def share_cores(
    machine: Machine, gpus: Sequence[Device | None], cores: list[Cpus], least: int
) -> list[Cpus]:
    """Gives each worker the cores near its GPU, and distant ones if it has fewer than `least`."""
    homes = [gpu.numa_node if gpu else None for gpu in gpus]
    near = {
        number: [core for core in cores if core[0] in cpus]
        for number, cpus in machine.numa_cpus.items()
    }
    if len(cores) < len(gpus):  # too few to split, so the kernel schedules workers on them
        return [_cpus_of((home is not None and near.get(home)) or cores) for home in homes]
    shares: list[list[Cpus]] = [[] for _ in gpus]
    for number, own in near.items():
        # Cores go to GPUs in KFD's order, not the ranks', as in the maps that sites publish.
        local = sorted(
            (gpu.node or 0, slot) for slot, gpu in enumerate(gpus) if gpu and homes[slot] == number
        )
        for (_, slot), part in zip(local, _split(own, len(local)), strict=True):
            shares[slot] = part
    _top_up(shares, cores, min(least, len(cores) // len(gpus)))
    return [_cpus_of(share) for share in shares]


def _top_up(shares: list[list[Cpus]], cores: list[Cpus], least: int) -> None:
    """Fills each share up to `least`, first with unused cores and then from the largest share."""
    taken = {core for share in shares for core in share}
    unused = [core for core in cores if core not in taken]
    if not taken:
        shares[:] = _split(unused, len(shares))
    for share in shares:
        while len(share) < least:
            share.append(unused.pop(0) if unused else max(shares, key=len).pop())


def _split(items: list[T], parts: int) -> list[list[T]]:
    size = len(items)
    return [items[size * at // parts : size * (at + 1) // parts] for at in range(parts)]


def _cpus_of(cores: list[Cpus]) -> Cpus:
    return tuple(sorted(cpu for core in cores for cpu in core))


def check_cpu_masks(recipe: Recipe) -> None:
    """Refuses bad `cluster.cpu_masks`, as far as the number of workers is known at launch."""
    cluster = recipe.cluster
    gpus = 0 if cluster.device == "cpu" else requested_gpus(recipe)
    parse_cpu_masks(cluster.cpu_masks, cluster.procs_per_node or gpus or 1)


def parse_cpu_masks(masks: Sequence[str], count: int) -> list[Cpus]:
    """Returns the CPUs of the first `count` local ranks, or nothing if there are no masks."""
    parsed = [_parse_mask(mask) for mask in masks]
    if 0 < len(parsed) < count:
        raise InputError(
            f"cluster.cpu_masks has {len(parsed)} mask(s), and the machine has {count} workers. "
            "Give one for each local rank, or set it to [] to have the cores chosen."
        )
    return parsed[:count]


def _parse_mask(mask: str) -> Cpus:
    text = mask.strip().lower()
    try:
        if re.fullmatch(rf"0x[0-9a-f]{{1,{MOST_CPUS // 4}}}", text):
            bits = int(text, 16)
            cpus = tuple(cpu for cpu in range(bits.bit_length()) if bits >> cpu & 1)
        else:  # Slurm's masks need no 0x, and `00000200` must not pass for CPU 200
            cpus = () if re.fullmatch(r"0[0-9]{2,}", text) else parse_cpus(text)
    except ValueError:
        cpus = ()
    if not cpus:
        raise InputError(
            f"cluster.cpu_masks has {mask[:60]!r}, which names no CPUs below {MOST_CPUS}. Write "
            'each local rank\'s as a list, such as "1-7,65-71", or as a mask, such as "0xfe".'
        )
    return cpus


_CORES_FOR_A_GPU = 4
"""The step, RCCL's proxy, the loader and the saver each need a core, even on another NUMA node."""
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}  # libc has no wrapper
_MPOL_PREFERRED = 1
_MOST_NUMA_NODES = 1024


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where one worker runs on its node. None stands for unknown."""

    device: int | None = None
    """The GPU's index in torch. It is planned for a run on CPUs too."""
    pci: str | None = None
    cores: Cpus = ()
    """The CPUs that the worker is bound to. Empty if it is not bound."""
    numa_node: int | None = None
    """The NUMA node of its GPU."""
    prefers_memory: bool = False
    """Whether it takes its memory from that NUMA node first."""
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
    """Places `count` local ranks on the granted `devices` and the `allowed` CPUs. It does no I/O.

    The devices keep their order without a layout, and with `masks`, since a site writes those for
    rank n on GPU n. `threads` is by default the fewest cores that any worker gets.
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
    if is_short and len(cpus) >= (threads or 1) * len(gpus):  # share out hardware threads
        return share_cores(machine, gpus, cpus, threads or 1)
    return shares


class Placer:
    """Plans the placements on this node. It reads the hardware once, and remembers each plan."""

    def __init__(self, recipe: Recipe) -> None:
        self.latest: list[Placement] = []
        self._cluster = recipe.cluster
        self._variables = worker_variables(os.environ, recipe.env)
        self._plans: dict[object, list[Placement]] = {}
        self._lock = threading.Lock()  # all of a node's workers ask at once

    def visible_gpus(self) -> list[Device]:
        """Returns the GPUs that workers see, in torch's order, or none if sysfs is malformed."""
        machine, _ = self._machine_and_problem
        return [machine.gpus[index] for index in masked(machine, self._variables)]

    def plan(
        self, count: int, layout: ParallelDims | None, gpus: int | None = None
    ) -> list[Placement]:
        """Returns a placement for each of the machine's `count` workers.

        `gpus` is how many GPUs torch finds here, 0 for a run on CPUs, or None to trust sysfs.
        """
        key = (count, layout, gpus)
        with self._lock:
            if key not in self._plans:
                self._plans[key] = self._plan(*key)
            self.latest = self._plans[key]
            return self.latest

    @cached_property
    def _machine_and_problem(self) -> tuple[Machine, str | None]:
        try:
            return read_machine(Path(self._cluster.sysfs)), None
        except MalformedError as error:
            return Machine(), str(error)

    def _plan(self, count: int, layout: ParallelDims | None, gpus: int | None) -> list[Placement]:
        cluster, variables = self._cluster, self._variables
        machine, problem = self._machine_and_problem
        devices = self.visible_gpus()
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
        plan = place(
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
            return plan
        problem += (
            " GPUs are used in their plain order, and cores are chosen without regard to them."
        )
        return [replace(each, warning=f"{problem} {each.warning or ''}".strip()) for each in plan]


def _threads(variables: Mapping[str, str], cpus: int, count: int, on_gpus: bool) -> int | None:
    """Returns a worker's thread count. On CPUs it affects rounding, so it ignores the binding."""
    if asked := re.match(r"\s*([1-9][0-9]{0,5})", variables.get("OMP_NUM_THREADS", "")):
        return int(asked[1])
    cpus = min(cpus, int(variables.get("SLURM_CPUS_PER_TASK", cpus)))
    return None if on_gpus else max(cpus // count, 1)


def _count_by_masks(variables: Mapping[str, str]) -> int:
    """Counts the GPUs that the device masks name, for a node whose sysfs shows none."""
    named = {token.strip() for token in variables.get("ROCR_VISIBLE_DEVICES", "").split(",")}
    later = {name: mask for name, mask in variables.items() if name != "ROCR_VISIBLE_DEVICES"}
    count = sum(bool(re.fullmatch(r"(?i)[0-9]+|GPU-[0-9a-f]+", token)) for token in named)
    return len(masked(Machine(gpus=(Device(),) * count), later))


def bind(placement: Placement) -> None:
    """Binds every thread of this process to its cores. Later threads and children inherit that."""
    if not placement.cores:
        return
    try:
        os.sched_setaffinity(0, placement.cores)
    except OSError as error:
        print(f"Warning: cannot bind to CPUs {format_cpus(placement.cores)}: {error.strerror}.")
        return
    bound: set[int] = set()
    while threads := numbered(Path("/proc/self/task")).keys() - bound:  # new ones may appear
        for thread in threads:
            with contextlib.suppress(OSError):  # the thread has ended
                os.sched_setaffinity(thread, placement.cores)
        bound |= threads
    prefer_memory(placement)


def prefer_memory(placement: Placement) -> None:
    """Makes this thread and its children allocate from the GPU's NUMA node while that has room."""
    call, node = _SET_MEMPOLICY.get(platform.machine()), placement.numa_node
    if not (call and placement.prefers_memory and node is not None and node < _MOST_NUMA_NODES):
        return
    mask = (ctypes.c_uint64 * (_MOST_NUMA_NODES // 64))()
    mask[node // 64] = 1 << node % 64
    long = ctypes.c_long  # the result is ignored, because a refusal does no harm
    ctypes.CDLL(None).syscall(long(call), long(_MPOL_PREFERRED), mask, long(_MOST_NUMA_NODES + 1))
