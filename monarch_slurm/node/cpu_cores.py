"""Shares a job's CPU cores out among the workers of a node, and reads `cluster.cpu_masks`."""

import re
from collections.abc import Sequence, Set
from typing import TypeVar

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.parallel_dims import requested_gpus
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.sysfs import MOST_CPUS, parse_cpus
from monarch_slurm.rocm.topology import Device, Machine

T = TypeVar("T")
Cpus = tuple[int, ...]


def physical_cores(machine: Machine, allowed: Set[int]) -> list[Cpus]:
    """Returns each core's allowed CPUs, sorted by NUMA node, as some machines interleave those."""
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
    if len(cores) < len(gpus):  # the kernel shares them out better than we could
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
