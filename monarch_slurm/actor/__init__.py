"""Actors on meshes of processes, with the names and meanings of PyTorch Monarch's."""

from monarch_slurm.actor.actor_context import (
    context,
    current_actor_name,
    current_rank,
    current_size,
)
from monarch_slurm.actor.actor_mesh import Actor, ActorMesh
from monarch_slurm.actor.channel import Channel, Port, PortReceiver
from monarch_slurm.actor.debugging.console import debug
from monarch_slurm.actor.endpoints import (
    Accumulator,
    Endpoint,
    as_endpoint,
    concurrent_endpoint,
    endpoint,
    send,
)
from monarch_slurm.actor.failure import (
    ActorError,
    MeshFailure,
    SupervisionError,
    tag_exception,
    unhandled_fault_hook,
)
from monarch_slurm.actor.future import Future
from monarch_slurm.actor.proc_mesh import (
    HostMesh,
    ProcMesh,
    all_hosts,
    get_or_spawn_controller,
    respawn,
    this_host,
    this_proc,
)
from monarch_slurm.actor.shape import Extent, Point, ValueMesh
from monarch_slurm.actor.supervision import shutdown_context
from monarch_slurm.actor.transport.tcp import dropped_messages

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "Channel",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "MeshFailure",
    "Point",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "SupervisionError",
    "ValueMesh",
    "all_hosts",
    "as_endpoint",
    "concurrent_endpoint",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "debug",
    "dropped_messages",
    "endpoint",
    "get_or_spawn_controller",
    "respawn",
    "send",
    "shutdown_context",
    "tag_exception",
    "this_host",
    "this_proc",
    "unhandled_fault_hook",
]
