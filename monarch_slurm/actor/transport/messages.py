"""What processes say to each other. Every message goes to, or comes from, a host's relay.

Hosts are numbered, and the hub of a network is host 0. Procs are named within their host.
Messages take effect in causal order, so nobody can call an actor before its relay knows of it.
"""

import itertools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, get_args

from monarch_slurm.actor.transport.serialization import Blob, Payload, Spans, carried_blob

MAIN_HOST = 0
RELAY_PROC = ""
"""The name of the process that runs a host's relay."""
SERVICE = ""
"""Stands for an actor's name, in a call to the process itself."""

# Methods that every actor has. PING answers when the mailbox reaches it, and MARKER when the
# actor has room for more, too. STOP never answers, and its payload is the actor's timeout.
PING, MARKER, STOP = "<ping>", "<marker>", "<stop>"

# The kinds of answer.
VALUE, ERROR, LOST = range(3)

ProcId: TypeAlias = tuple[int, str]
"""A host, and the name of a proc on it."""
Address: TypeAlias = tuple[int, str, int]
"""Host, proc and port."""
Answer: TypeAlias = tuple[int, int, Payload]
"""Rank, kind, and the value or error."""
Target: TypeAlias = tuple[str, int]
"""A proc, and its rank in the mesh that is addressed."""
Shape: TypeAlias = tuple[list[str], list[int]]
"""The labels and sizes of the mesh that is addressed."""
NO_SHAPE: Shape = ([], [])
OutputLine: TypeAlias = tuple[str, int, str, list[int]]
"""The label of a proc mesh, 1 or 2 for stdout or stderr, the text, and the ranks that wrote it."""


class InheritedState(NamedTuple):
    """What a new proc takes over from the process that asked for it."""

    search_path: bytes
    """Pickled: only the new proc may load an entry that brings its own way of importing."""
    main: ProcId
    hosts: Sequence[int]
    bootstrap: Payload | None


class StartProcs(NamedTuple):
    host: int
    targets: list[Target]
    watch: Address
    """Is told of each rank's end: LOST with a MeshFailure, or else VALUE."""
    label: str
    inherited: InheritedState


class KillProcs(NamedTuple):
    host: int
    targets: list[Target]
    reply: Address


class SpawnActors(NamedTuple):
    host: int
    targets: list[Target]
    watch: Address
    actor: str
    cls: Payload
    arguments: Payload
    procs: bytes


class Construct(NamedTuple):
    rank: int
    actor: str
    cls: Payload
    arguments: Payload
    procs: bytes


class Cast(NamedTuple):
    """One message for all of a host's actors in a mesh."""

    host: int
    targets: list[Target]
    gathered: bool
    """Whether the host's answers go back together."""
    fold: Payload | None
    """A function of ours, by which the relay makes one answer of them."""
    actor: str
    method: str
    takes_port: bool
    payload: Payload
    shape: Shape
    reply: Address | None


class Invoke(NamedTuple):
    rank: int
    actor: str
    method: str
    takes_port: bool
    payload: Payload
    shape: Shape
    reply: Address | None


class Reply(NamedTuple):
    """One actor's answer, to its relay."""

    host: int
    reply: Address
    answer: Answer


class Deliver(NamedTuple):
    host: int
    proc: str
    port: int
    answers: list[Answer]


class ActorEnded(NamedTuple):
    host: int
    proc: str
    actor: str
    failure: Any
    """A MeshFailure, or None after a clean stop."""


class StillStopping(NamedTuple):
    """Shows that the process of an actor that was asked to stop is not frozen."""

    host: int
    proc: str
    actor: str


class ExitReason(NamedTuple):
    """Why a proc is about to exit."""

    host: int
    proc: str
    reason: str


class OwnerGone(NamedTuple):
    """A proc that has spawned something on this host has ended."""

    host: int
    owner: ProcId


class Output(NamedTuple):
    host: int
    lines: list[OutputLine]


class HostLost(NamedTuple):
    lost: int
    name: str
    reason: str


class InitProc(NamedTuple):
    """A new proc's first message."""

    host: int
    host_name: str
    proc: str
    address: str
    key: bytes
    lost_hosts: list[HostLost]
    ignored_signals: tuple[int, ...]
    inherited: InheritedState


class Heartbeat(NamedTuple):
    host_name: str


class Shutdown(NamedTuple):
    pass


Routed: TypeAlias = (
    StartProcs
    | KillProcs
    | SpawnActors
    | Cast
    | Reply
    | Deliver
    | ActorEnded
    | StillStopping
    | ExitReason
    | OwnerGone
    | Output
)
"""These are for the relay of their `host`."""
Message: TypeAlias = Routed | Construct | Invoke | HostLost | InitProc | Heartbeat | Shutdown

_TYPES = get_args(Message)
_NUMBERS = {kind: number for number, kind in enumerate(_TYPES)}


def encode(message: Message) -> tuple[bytes, list[Blob]]:
    """As a plain tuple, which pickles several times faster. The transport carries the blobs."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps((_NUMBERS[type(message)], *message), 5, buffer_callback=buffers.append)
    return body, [*map(carried_blob, buffers)]


def decode(body: bytes | bytearray, next_blob: Callable[[Spans], Blob]) -> Message:
    fields = pickle.loads(body, buffers=itertools.repeat(next_blob))
    message: Message = tuple.__new__(_TYPES[fields[0]], fields[1:])
    return message
