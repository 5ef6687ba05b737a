"""How messages and large values travel between processes. It imports no layer above it."""

from monarch_slurm.actor.transport.connection_pool import ConnectionPool, Route, serve_requests
from monarch_slurm.actor.transport.interfaces import (
    Interface,
    local_interfaces,
    other_fast_interfaces,
    pair_interfaces,
)
from monarch_slurm.actor.transport.serialization import memfd_create, memory_at
from monarch_slurm.actor.transport.striping import PIECE_BYTES, StripedTransfer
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
    "LOOPBACK", "PIECE_BYTES", "AuthenticatedServer", "ConnectionInfo", "ConnectionPool",
    "Interface", "Route", "StripedTransfer", "connect", "local_interfaces", "memfd_create",
    "memory_at", "other_fast_interfaces", "pair_interfaces", "receive_exactly", "receive_into",
    "send_all", "serve_requests",
]  # fmt: skip
