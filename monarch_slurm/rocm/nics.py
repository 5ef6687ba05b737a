"""Finds the network card nearest each GPU."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from monarch_slurm.rocm.sysfs import entries, read_integer, read_text


@dataclass(frozen=True)
class _Nic:
    name: str
    megabits: float
    route: tuple[str, ...]
    numa_node: int | None


def nearest_nics(sysfs: Path, gpus: dict[str, int | None]) -> dict[str, str]:
    """By PCI address, given each one's NUMA node. Equally near cards are dealt out in turn."""
    nics = _fastest(sysfs) if gpus else []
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


def _fastest(sysfs: Path) -> list[_Nic]:
    """A management port may well be nearer than the fabric's cards, and is no use."""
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
    """None if it is down, and 0 if it does not say."""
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
    """The root complex and the bridges on the way to a device."""
    parts = Path(os.path.realpath(device)).parts
    roots = [at for at, part in enumerate(parts) if re.fullmatch(r"pci[0-9a-f]+:[0-9a-f]+", part)]
    return parts[roots[0] :] if roots else ()


def _shared_hops(one: tuple[str, ...], other: tuple[str, ...]) -> int:
    return sum(one[: at + 1] == other[: at + 1] for at in range(len(one)))
