"""How the agents find the controller, and which network they use."""

import contextlib
import os
import socket
from dataclasses import asdict

import psutil

from monarch_slurm.actor.doorway import Invitation
from monarch_slurm.actor.runtime import LOOPBACK
from monarch_slurm.errors import InputError
from monarch_slurm.rundir import RunDir, is_listed, known_fields, read_json, write_json
from monarch_slurm.slurm import commands


def publish(rundir: RunDir, job_epoch: int, invitation: Invitation, console: Invitation) -> None:
    for stale in (*rundir.control.glob("rendezvous-*.json"), *rundir.control.glob("agents/*.json")):
        if stale != rundir.rendezvous(job_epoch) and not stale.name.startswith(f"{job_epoch}-"):
            stale.unlink(missing_ok=True)
    content = {"store": asdict(invitation), "console": asdict(console)}
    write_json(rundir.rendezvous(job_epoch), content, private=True)


def look_up(rundir: RunDir, job_epoch: int, what: str = "store") -> Invitation | None:
    with contextlib.suppress(OSError):  # it is removed when the job ends
        if is_listed(path := rundir.rendezvous(job_epoch)):
            return Invitation(**known_fields(Invitation, read_json(path)[what]))
    return None


def console_address(head: str) -> str:
    """Where the login node can reach the controller, which may be on another network."""
    with contextlib.suppress(OSError, KeyError):
        if not (address := address_towards(os.environ["SLURM_SUBMIT_HOST"])).startswith("127."):
            return address
    return head


def head_address(interface: str | None, nodes_on_slurm: int) -> str:
    """Where the controller listens: on one interface, which on one machine is loopback."""
    if nodes_on_slurm <= 1:
        return LOOPBACK
    addresses = _addresses()
    if interface:
        if interface not in addresses.values():
            raise InputError(
                f"cluster.interface is {interface}, but {socket.gethostname()} has IPv4 addresses "
                f"only on {', '.join(sorted(set(addresses.values())))}."
            )
        return next(address for address, name in addresses.items() if name == interface)
    # The route to another node, since a host's own name often resolves to loopback.
    other = commands.node_address(commands.node_names(os.environ["SLURM_JOB_NODELIST"])[-1])
    try:
        return address_towards(other)
    except OSError as error:
        raise InputError(f"Found no route to {other}: {error}. Set cluster.interface.") from None


def address_towards(peer: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 1))  # sends nothing
        address: str = probe.getsockname()[0]
    return address


def interface_towards(peer: str) -> str:
    return _addresses()[address_towards(peer)]


def _addresses() -> dict[str, str]:
    return {
        entry.address: name
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }
