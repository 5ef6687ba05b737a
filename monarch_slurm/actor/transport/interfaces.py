"""Finds a host's other fast network interfaces, and pairs them with those of another host."""

import socket
from collections.abc import Sequence
from ipaddress import IPv4Interface
from string import digits
from typing import NamedTuple

import psutil


class Interface(NamedTuple):
    """A network interface that is up, with one of its IPv4 addresses."""

    name: str
    address: IPv4Interface
    megabits: int
    """0 if the driver reports no speed, as those of InfiniBand and Slingshot often do."""


def local_interfaces() -> list[Interface]:
    """This host's interfaces, once for each address. An alias such as eth0:1 counts as eth0."""
    links, found = psutil.net_if_stats(), []
    for label, entries in psutil.net_if_addrs().items():
        if (link := links.get(name := label.partition(":")[0])) and link.isup:
            found += [
                Interface(name, IPv4Interface(f"{e.address}/{e.netmask or 32}"), link.speed)
                for e in entries
                if e.family == socket.AF_INET
            ]
    return found


def other_fast_interfaces(address: str, interfaces: Sequence[Interface]) -> list[Interface]:
    """The interfaces that are at least as fast as the one with this address, each once.

    If a speed is unknown, the names must be alike, as are `hsn0` and `hsn1`. A job on loopback gets
    none, and a job on a private network gets none that has a public address.
    """
    main = next((one for one in interfaces if str(one.address.ip) == address), None)
    if main is None or main.address.is_loopback:
        return []

    def is_fast(other: Interface) -> bool:
        if main.megabits and other.megabits:
            return other.megabits >= main.megabits
        return other.name.rstrip(digits) == main.name.rstrip(digits)

    chosen: dict[str, Interface] = {}
    for other in interfaces:
        ip = other.address.ip
        is_allowed = not ip.is_loopback and (main.address.ip.is_global or not ip.is_global)
        if other.name != main.name and is_allowed and is_fast(other):
            chosen.setdefault(other.name, other)
    return [*chosen.values()]


def pair_interfaces(
    ours: Sequence[Interface], theirs: Sequence[Interface]
) -> list[tuple[Interface, Interface]]:
    """Pairs interfaces one to one: by subnet, and by name where that does not decide."""
    own_addresses = {one.address.ip for one in ours}  # such as docker0's, which all hosts have

    def likeness(pair: tuple[Interface, Interface]) -> tuple[bool, bool]:
        return pair[1].address.ip in pair[0].address.network, pair[0].name == pair[1].name

    candidates = [(a, b) for a in ours for b in theirs if b.address.ip not in own_addresses]
    pairs: list[tuple[Interface, Interface]] = []
    for pair in sorted(candidates, key=likeness, reverse=True):
        if any(likeness(pair)) and not any(a == pair[0] or b == pair[1] for a, b in pairs):
            pairs.append(pair)
    return pairs
