"""What processes say to each other. Every message goes to, or comes from, a host's relay.

Hosts are numbered, and host 0 is the main program's. Procs are named within their host.
"""

from typing import NamedTuple, TypeAlias

from monarch_slurm.actor.shape import Extent

MAIN_HOST = 0
RELAY_PROC = ""
"""The name of the process that runs a host's relay."""

CONSTRUCT = "__init__"

# The kinds of answer.
VALUE, ERROR, LOST = range(3)

Address: TypeAlias = tuple[int, str, int]
"""Host, proc and port."""
Answer: TypeAlias = tuple[int, int, bytes]
"""Rank, kind, and the pickled value or error."""
Target: TypeAlias = tuple[str, int]
"""A proc, and its rank in the mesh that is addressed."""


class StartProcs(NamedTuple):
    host: int
    targets: list[Target]
    mesh_name: str
    owner: Address
    search_path: list[str]


class StopProcs(NamedTuple):
    host: int
    targets: list[Target]
    reply: Address


class Call(NamedTuple):
    actor: str
    method: str
    payload: bytes
    extent: Extent
    reply: Address | None


class Cast(NamedTuple):
    """One message for all of a host's actors in a mesh."""

    host: int
    targets: list[Target]
    call: Call


class Invoke(NamedTuple):
    rank: int
    call: Call


class Reply(NamedTuple):
    """One actor's answer. Its relay sends on all the answers of the host together."""

    reply: Address
    answer: Answer


class Deliver(NamedTuple):
    host: int
    proc: str
    port: int
    answers: list[Answer]


class Report(NamedTuple):
    """Tells an owner of a failure."""

    host: int
    proc: str
    port: int
    failure: bytes
    """Pickled, as it may hold an exception that only the owner can import."""


class HostLost(NamedTuple):
    lost: int
    reason: str


class Welcome(NamedTuple):
    """A new proc's first message."""

    host: int
    host_name: str
    proc: str
    search_path: list[str]
    ignored_signals: tuple[int, ...]


class Heartbeat(NamedTuple):
    host_name: str


class Shutdown(NamedTuple):
    pass


Routed: TypeAlias = StartProcs | StopProcs | Cast | Deliver | Report
Message: TypeAlias = Routed | Invoke | Reply | HostLost | Welcome | Heartbeat | Shutdown
