"""How messages and large values travel between processes. It imports no layer above it."""

from monarch_slurm.actor.transport.serialization import memfd_create, memory_at
from monarch_slurm.actor.transport.tcp import (
    LOOPBACK,
    AuthenticatedServer,
    ConnectionInfo,
    connect,
    receive_exactly,
    receive_into,
    send_all,
)

__all__ = [
    "LOOPBACK", "AuthenticatedServer", "ConnectionInfo", "connect", "memfd_create", "memory_at",
    "receive_exactly", "receive_into", "send_all",
]  # fmt: skip
