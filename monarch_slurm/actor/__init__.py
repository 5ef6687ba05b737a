"""Actors on meshes of processes, with the names and meanings of PyTorch Monarch's."""

from monarch_slurm.actor.actor_mesh import Actor, ActorMesh
from monarch_slurm.actor.channel import Channel, Port, PortReceiver
from monarch_slurm.actor.context import current_rank, current_size
from monarch_slurm.actor.endpoint import Endpoint, endpoint
from monarch_slurm.actor.failure import (
    ActorError,
    MeshFailure,
    SupervisionError,
    unhandled_fault_hook,
)
from monarch_slurm.actor.future import Future
from monarch_slurm.actor.proc_mesh import HostMesh, ProcMesh, this_host
from monarch_slurm.actor.shape import Extent, Point, ValueMesh

__all__ = [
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
    "current_rank",
    "current_size",
    "endpoint",
    "this_host",
    "unhandled_fault_hook",
]
