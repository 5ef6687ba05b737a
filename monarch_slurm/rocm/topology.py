"""A node's GPUs, links, NUMA nodes, cores and network cards, read from sysfs with no ROCm tool.

KFD is the compute side of the amdgpu driver. It lists each GPU and each group of CPUs as a numbered
"node". In the classes here, None stands for unknown.
"""

import os
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path

from monarch_slurm.errors import InputError
from monarch_slurm.rocm.sysfs import (
    MalformedError,
    entries,
    numbered,
    read_cpus,
    read_integer,
    read_properties,
    read_text,
)

KFD_TOPOLOGY = Path("class/kfd/kfd/topology")
_KFD_TARGET = Path("devices/virtual/kfd/kfd/topology")  # the target of the KFD_TOPOLOGY link
_XGMI = 11
_VRAM_HEAPS = (1, 2)

_Nodes = dict[int, dict[str, int]]


@dataclass(frozen=True, kw_only=True)
class Link:
    """A direct Infinity Fabric (XGMI) link to another GPU."""

    peer: int
    """The KFD node at the other end."""
    weight: int | None = None
    """Lower is nearer: 13 inside a package, 15 between two."""
    megabytes_per_second: int | None = None


@dataclass(frozen=True, kw_only=True)
class Device:
    """One GPU as the runtime counts them: a package, a die or a partition."""

    gfx: str | None = None
    hive: int | None = None
    numa_node: int | None = None
    memory_bytes: int | None = None
    pci: str | None = None
    """The address in /sys/bus/pci/devices. The partitions of one package share it."""
    partition: int = 0
    """The partition's number among the devices that share `pci`."""
    node: int | None = None
    """The number of its KFD node."""
    device_id: int | None = None
    compute_units: int | None = None
    uuid: str | None = None
    render_minor: int | None = None
    compute_partition: str | None = None
    memory_partition: str | None = None
    nic: str | None = None
    """The nearest of the node's fastest network cards."""
    links: tuple[Link, ...] = field(default=(), repr=False)


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The hardware of one node."""

    gpus: tuple[Device, ...] = ()
    """The GPUs that this process may use, in the order of the ROCm runtime (ROCr)."""
    numa_cpus: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """The CPUs of each NUMA node, which are empty if they are not known."""
    numa_cpu_counts: dict[int, int] = field(default_factory=dict)
    """The number of CPUs of each NUMA node, according to KFD."""
    cores: tuple[tuple[int, ...], ...] = ()
    """The CPUs (hardware threads) of each physical core."""
    hidden_nodes: tuple[int, ...] = ()
    """KFD nodes that cannot be read, as when a cgroup keeps a GPU from the job."""


def read_machine(sysfs: Path) -> Machine:
    """Reads the machine from `sysfs`, which stands for /sys. Without KFD, it has no GPUs."""
    return _with_sysfs(_read_nodes(sysfs / KFD_TOPOLOGY / "nodes"), sysfs)


def read_kfd(topology_dir: Path) -> Machine:
    """Reads the folder that holds KFD's `nodes/`, and the sysfs around it if its path shows one."""
    if not os.path.isdir(topology_dir / "nodes"):
        raise InputError(
            f"{topology_dir} is not a KFD topology directory: it has no nodes/ that can be read. "
            f"Give /sys/{KFD_TOPOLOGY}, which the amdgpu driver makes, or a copy of it."
        )
    machine = _read_nodes(topology_dir / "nodes")
    parts = Path(os.path.abspath(topology_dir)).parts
    for tail in (KFD_TOPOLOGY.parts, _KFD_TARGET.parts):
        if parts[-len(tail) :] == tail:
            return _with_sysfs(machine, Path(*parts[: -len(tail)]))
    return machine


def _read_nodes(folder: Path) -> Machine:
    folders = numbered(folder)
    nodes: _Nodes = {
        number: found
        for number, path in folders.items()
        if (found := read_properties(path / "properties", "simd_count"))
    }
    counts = {n: node["cpu_cores_count"] for n, node in nodes.items() if _has_cpus(node)}
    return Machine(
        gpus=tuple(_read_gpu(folders[n], nodes) for n, node in nodes.items() if node["simd_count"]),
        numa_cpus=dict.fromkeys(counts, ()),
        numa_cpu_counts=counts,
        hidden_nodes=tuple(number for number in folders if number not in nodes),
    )


def _has_cpus(node: dict[str, int]) -> bool:
    return bool(node.get("cpu_cores_count"))


def _read_gpu(folder: Path, nodes: _Nodes) -> Device:
    number, path = int(folder.name), folder / "properties"
    own, links = nodes[number], _read_links(folder, nodes)
    location, per_unit = own.get("location_id"), own.get("simd_per_cu")
    if (location or 0) > 0xFFFF or own.get("domain", 0) > 0xFFFFFFFF:
        raise MalformedError(path, "domain and location_id make no PCI address")
    if per_unit and own["simd_count"] % per_unit:
        raise MalformedError(path, "simd_count is not a multiple of simd_per_cu")
    near = [number, *(link["node_to"] for link in sorted(links, key=lambda k: k.get("weight", 0)))]
    return Device(
        node=number,
        gfx=_gfx(own.get("gfx_target_version"), path),
        hive=own.get("hive_id") or None,
        numa_node=next((node for node in near if _has_cpus(nodes[node])), None),
        memory_bytes=_read_memory(folder),
        # A partition's number stands where the PCI function would.
        pci=None if location is None else _address(own.get("domain", 0), location),
        partition=(location or 0) & 7,
        device_id=own.get("device_id") or None,
        compute_units=own["simd_count"] // per_unit if per_unit else None,
        uuid=f"GPU-{own['unique_id']:016x}" if own.get("unique_id") else None,
        render_minor=own.get("drm_render_minor") or None,
        links=tuple(
            Link(
                peer=link["node_to"],
                weight=link.get("weight"),
                megabytes_per_second=link.get("max_bandwidth") or None,
            )
            for link in links
            if link["type"] == _XGMI and nodes[link["node_to"]]["simd_count"]
        ),
    )


def _address(domain: int, location: int) -> str:
    return f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.0"


def _gfx(version: int | None, path: Path) -> str | None:
    if not version:
        return None
    major, minor, step = version // 10000, version // 100 % 100, version % 100
    if not 0 < major < 100 or max(minor, step) > 15:
        raise MalformedError(path, f"gfx_target_version {version} names no gfx target")
    return f"gfx{major}{minor:x}{step:x}"


def _read_links(folder: Path, nodes: _Nodes) -> list[dict[str, int]]:
    """Returns the node's direct links to nodes that are not hidden."""
    links, number = [], int(folder.name)
    for entry in numbered(folder / "io_links").values():
        link = read_properties(path := entry / "properties", "type", "node_to")
        if link and (link.get("node_from", number) != number or link["node_to"] == number):
            raise MalformedError(path, f"it is not a link from node {number} to another")
        if link and link["node_to"] in nodes:
            links.append(link)
    return links


def _read_memory(folder: Path) -> int | None:
    total = 0
    for entry in numbered(folder / "mem_banks").values():
        if not (bank := read_properties(entry / "properties", "heap_type", "size_in_bytes")):
            return None  # a partial sum would mislead
        total += bank["size_in_bytes"] if bank["heap_type"] in _VRAM_HEAPS else 0
    return total or None


def _with_sysfs(machine: Machine, sysfs: Path) -> Machine:
    numa_cpus = {
        number: read_cpus(path / "cpulist") or ()
        for number, path in numbered(sysfs / "devices/system/node", "node").items()
    }
    folders = {gpu.pci: sysfs / "bus/pci/devices" / gpu.pci for gpu in machine.gpus if gpu.pci}
    gpus = [_with_pci_files(gpu, folders[gpu.pci]) if gpu.pci else gpu for gpu in machine.gpus]
    nics = _nearest_nics(sysfs, {gpu.pci: gpu.numa_node for gpu in gpus if gpu.pci})
    return replace(
        machine,
        gpus=tuple(replace(gpu, nic=nics.get(gpu.pci or "")) for gpu in gpus),
        numa_cpus=machine.numa_cpus | numa_cpus,
        cores=_read_cores(sysfs),
    )


def _with_pci_files(gpu: Device, folder: Path) -> Device:
    return replace(
        gpu,
        numa_node=read_integer(folder / "numa_node") if gpu.numa_node is None else gpu.numa_node,
        compute_partition=_read_mode(folder / "current_compute_partition"),
        memory_partition=_read_mode(folder / "current_memory_partition"),
    )


def _read_mode(path: Path) -> str | None:
    mode = (read_text(path) or "UNKNOWN").upper()
    if not (mode.isascii() and mode.isalnum()):
        raise MalformedError(path, f"{mode[:40]!r} is not a partition mode")
    return None if mode == "UNKNOWN" else mode


def _read_cores(sysfs: Path) -> tuple[tuple[int, ...], ...]:
    cores: list[tuple[int, ...]] = []
    seen: set[int] = set()
    for cpu, folder in numbered(sysfs / "devices/system/cpu", "cpu").items():
        path = folder / "topology/thread_siblings_list"
        if cpu not in seen and (siblings := read_cpus(path)):
            if cpu not in siblings or seen.intersection(siblings):
                raise MalformedError(path, f"it does not list the threads of CPU {cpu}'s core")
            cores.append(siblings)
            seen.update(siblings)
    return tuple(cores)


@dataclass(frozen=True)
class _Nic:
    name: str
    megabits: float
    route: tuple[str, ...]
    numa_node: int | None


def _nearest_nics(sysfs: Path, gpus: dict[str, int | None]) -> dict[str, str]:
    """Picks the nearest NIC for each of `gpus` (PCI address: NUMA node). Tied NICs take turns."""
    nics = _fastest_nics(sysfs) if gpus else []
    chosen: dict[str, str] = {}
    for address, numa_node in gpus.items() if nics else ():
        route, uses = _route(sysfs / "bus/pci/devices" / address), Counter(chosen.values())
        nearness = [
            (
                _shared_hops(route, nic.route),
                numa_node is not None and nic.numa_node == numa_node,
                -uses[nic.name],
            )
            for nic in nics
        ]
        chosen[address] = nics[nearness.index(max(nearness))].name
    return chosen


def _fastest_nics(sysfs: Path) -> list[_Nic]:
    """Leaves out slow cards, as a management port may well be nearer than the fabric's cards."""
    rdma = {path: _rdma_megabits(path) for path in entries(sysfs / "class/infiniband")}
    plain = {path: _megabits(path) for path in entries(sysfs / "class/net")}
    by_device: dict[str, _Nic] = {}
    for path, megabits in (rdma | plain).items():  # RDMA first: RCCL knows a card by that name
        if megabits is not None and os.path.isdir(device := path / "device"):
            nic = _Nic(path.name, megabits, _route(device), read_integer(device / "numa_node"))
            by_device.setdefault(os.path.realpath(device), nic)
    best = max((nic.megabits for nic in by_device.values()), default=0)
    return [nic for nic in by_device.values() if nic.megabits == best]


def _megabits(folder: Path) -> float | None:
    """Returns None if the interface is down, and 0 if it does not give its speed."""
    if read_text(folder / "operstate") == "down":
        return None
    speed = read_integer(folder / "speed") or 0
    return 0 if speed == 2**32 - 1 else speed  # -1, as old kernels print it


def _rdma_megabits(folder: Path) -> float | None:
    rates = [
        re.match(r"[0-9]+(\.[0-9]+)?", read_text(port / "rate") or "")
        for port in entries(folder / "ports")
        if "ACTIVE" in (read_text(port / "state") or "ACTIVE")
    ]
    return max((1000 * float(rate[0]) if rate else 0 for rate in rates), default=None)


def _route(device: Path) -> tuple[str, ...]:
    """Returns the PCI root complex and the bridges on the way to a device."""
    parts = Path(os.path.realpath(device)).parts
    roots = [at for at, part in enumerate(parts) if re.fullmatch(r"pci[0-9a-f]+:[0-9a-f]+", part)]
    return parts[roots[0] :] if roots else ()


def _shared_hops(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    return sum(one[: at + 1] == other[: at + 1] for at in range(len(one)))
