"""How the agents find the controller: the choice of a network, and the file with its address."""

import contextlib
import os
import secrets
import socket
import threading
import time
from dataclasses import asdict
from functools import partial

import psutil

from monarch_slurm.actor.transport import (
    LOOPBACK,
    AuthenticatedServer,
    ConnectionInfo,
    connect,
    receive_exactly,
)
from monarch_slurm.errors import InputError, SlurmError
from monarch_slurm.rundir import RunDir, exists_uncached, known_fields, read_json, write_json
from monarch_slurm.slurm import commands

_TRY_SECONDS = 3
_LATECOMER_SECONDS = 15
_FIRST_ANSWER_SECONDS = 120
_FABRICS = ("hsn", "ib")  # their drivers often report no speed


def publish(
    rundir: RunDir, job_epoch: int, connection_info: ConnectionInfo, console: ConnectionInfo
) -> None:
    """Write the controller's addresses and keys for this job, and remove those of earlier jobs."""
    for stale in (*rundir.control.glob("rendezvous-*.json"), *rundir.control.glob("agents/*")):
        if stale != rundir.rendezvous(job_epoch) and not stale.name.startswith(f"{job_epoch}-"):
            stale.unlink(missing_ok=True)
    content = {"store": asdict(connection_info), "console": asdict(console)}
    path = rundir.rendezvous(job_epoch)
    rundir.write_with_reserve(lambda: write_json(path, content, private=True))


def look_up(rundir: RunDir, job_epoch: int, what: str = "store") -> ConnectionInfo | None:
    """Read how to reach the controller's store or console. Return None if none is published."""
    with contextlib.suppress(OSError):  # it is removed when the job ends
        if exists_uncached(path := rundir.rendezvous(job_epoch)):
            return ConnectionInfo(**known_fields(ConnectionInfo, read_json(path)[what]))
    return None


class InterfaceProbe:
    """Has every node try each address of the head node, if there are several to choose from."""

    def __init__(self, rundir: RunDir, job_epoch: int, interface: str | None, nodes: int) -> None:
        self._others = nodes - 1
        self._path = rundir.interface_probe(job_epoch)
        self._reached: dict[str, set[int]] = {
            address: set() for address in (_candidates(interface) if nodes > 1 else [LOOPBACK])
        }
        self._news_at = time.monotonic()
        self._servers = []
        if len(self._reached) > 1:
            key = secrets.token_bytes(32)
            self._servers = [
                AuthenticatedServer(at, key, partial(self._note, at)) for at in self._reached
            ]
            places = [server.server_address for server in self._servers]
            offer = {"places": places, "key": key.hex()}
            write = partial(write_json, self._path, offer, durable=False, private=True)
            rundir.write_with_reserve(write)

    def _note(self, address: str, connection: socket.socket) -> None:
        self._reached[address].add(int.from_bytes(receive_exactly(connection, 4)))
        self._news_at = time.monotonic()
        connection.sendall(b"y")

    def choose(self) -> str:
        """Wait for the nodes, and return the best of the addresses that most of them reach."""
        while self._servers and not self._is_decided():
            time.sleep(0.05)
        for server in self._servers:
            server.close()
        self._path.unlink(missing_ok=True)
        if self._servers and not any(self._reached.values()):
            named = _route_by_name()
            return max(self._reached, key=lambda address: address == named)
        return max(self._reached, key=lambda address: len(self._reached[address]))

    def _is_decided(self) -> bool:
        best, *others = (nodes.copy() for nodes in self._reached.values())
        heard = len(best.union(*others))
        patience = _LATECOMER_SECONDS if heard < self._others else _TRY_SECONDS
        silence = time.monotonic() - self._news_at
        return len(best) == self._others or silence > (patience if heard else _FIRST_ANSWER_SECONDS)


def answer_interface_probe(rundir: RunDir, job_epoch: int, node: int) -> bool:
    """Have this agent try the head node's addresses. Return False if no probe is under way."""
    if not exists_uncached(path := rundir.interface_probe(job_epoch)):
        return False
    try:
        offer = read_json(path)
    except OSError:  # the probe has ended
        return False
    key = bytes.fromhex(offer["key"])

    def report(address: str, port: int) -> None:
        with (
            contextlib.suppress(OSError),
            connect((address, port), key, _TRY_SECONDS) as connection,
        ):
            connection.sendall(node.to_bytes(4))
            connection.recv(1)

    for place in offer["places"]:
        threading.Thread(target=report, args=place, daemon=True).start()
    return True


def _candidates(interface: str | None) -> list[str]:
    """List this host's addresses, fastest first. Ties go to the network of Slurm's node names."""
    addresses, links = _addresses(), psutil.net_if_stats()
    if interface:
        if interface not in addresses.values():
            raise InputError(
                f"cluster.interface is {interface}, but {socket.gethostname()} has IPv4 addresses "
                f"only on {', '.join(sorted(set(addresses.values())))}."
            )
        return [next(address for address, name in addresses.items() if name == interface)]
    usable = [
        at for at, name in addresses.items() if not at.startswith("127.") and links[name].isup
    ]
    if not usable:
        raise InputError(f"{socket.gethostname()} has no network interface with an IPv4 address.")
    named = _route_by_name() if usable[1:] else None

    def preference(address: str) -> tuple[bool, int, bool]:
        name = addresses[address]
        return name.startswith(_FABRICS), links[name].speed, address == named

    return sorted(usable, key=preference, reverse=True)


def _route_by_name() -> str | None:
    with contextlib.suppress(OSError, SlurmError):
        other = commands.node_names(os.environ["SLURM_JOB_NODELIST"])[-1]
        return address_towards(commands.node_address(other))
    return None


def console_address(head: str) -> str:
    """Return the address at which the login node, perhaps on another network, can reach us."""
    with contextlib.suppress(OSError, KeyError):
        if not (address := address_towards(os.environ["SLURM_SUBMIT_HOST"])).startswith("127."):
            return address
    return head


def address_towards(peer: str) -> str:
    """Return this host's address on the route to a peer."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 1))  # sends nothing
        address: str = probe.getsockname()[0]
    return address


def interface_towards(peer: str) -> str:
    """Return the name of the network interface on the route to a peer."""
    return _addresses()[address_towards(peer)]


def _addresses() -> dict[str, str]:
    return {
        entry.address: name.partition(":")[0]  # an alias such as eth0:1 counts as eth0
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }
