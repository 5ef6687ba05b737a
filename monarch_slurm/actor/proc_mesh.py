"""Meshes of hosts, and of the processes started on them."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec, TypeVar, cast

import cloudpickle

from monarch_slurm.actor import messages, runtime
from monarch_slurm.actor.actor_mesh import Actor, ActorMesh
from monarch_slurm.actor.calls import PendingCall, ProcId, targets_by_host
from monarch_slurm.actor.endpoint import check_signature
from monarch_slurm.actor.failure import MeshFailure
from monarch_slurm.actor.future import Future
from monarch_slurm.actor.messages import Address, Answer, Target
from monarch_slurm.actor.shape import Extent, Mesh

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")


class HostMesh(Mesh[int]):
    def spawn_procs(
        self, per_host: Mapping[str, int] | None = None, *, name: str | None = None
    ) -> "ProcMesh":
        """Start processes on every host, and return at once. Their dimensions follow the hosts'."""
        local = Extent(per_host or {}, (per_host or {}).values())
        if not all(isinstance(size, int) and size > 0 for size in local.sizes):
            raise ValueError(f"Each dimension needs a size of at least 1, not {local}.")
        extent = Extent([*self.extent, *local], [*self.extent.sizes, *local.sizes])
        here = runtime.current()
        mesh_name = here.unique_name(name or "procs")
        procs = [
            (host, f"{mesh_name}/{i}") for host in self._members for i in range(local.nelements)
        ]
        targets = targets_by_host(procs)
        owner = _HostWatch(mesh_name, targets).address
        for host, on_host in targets.items():
            here.send(messages.StartProcs(host, on_host, mesh_name, owner, sys.path))
        return ProcMesh(extent, procs, owner)


class ProcMesh(Mesh[ProcId]):
    def __init__(self, extent: Extent, procs: Sequence[ProcId], owner: Address) -> None:
        super().__init__(extent, procs)
        self._owner = owner
        self._total = len(procs)

    def spawn(self, name: str, Class: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs) -> A:
        """Build an actor in every proc, and return their mesh at once."""
        if not (isinstance(Class, type) and issubclass(Class, Actor)):
            raise ValueError(f"{Class!r} must be a subclass of Actor.")
        check_signature(Class, args, kwargs)
        here = runtime.current()
        mesh_name = here.unique_name(name)
        payload = cloudpickle.dumps((here.new_address(), cloudpickle.dumps((Class, args, kwargs))))
        call = messages.Call(mesh_name, messages.CONSTRUCT, payload, self.extent, None)
        for host, targets in targets_by_host(self._members).items():
            here.send(messages.Cast(host, targets, call))
        return cast(A, ActorMesh(mesh_name, Class, self.extent, self._members))

    def stop(self) -> Future[None]:
        """End the processes. The future is ready when they are gone."""
        here = runtime.current()
        if len(self) != self._total or self._owner[:2] != (here.host, here.proc):
            raise ValueError("Only the whole mesh can be stopped, by the process that spawned it.")
        here.receivers.pop(self._owner[2], None)
        targets = targets_by_host(self._members)
        pending = PendingCall(targets, lambda answers: None)
        for host, on_host in targets.items():
            here.send(messages.StopProcs(host, on_host, pending.address))
        return pending.future


class _HostWatch:
    """Turns the loss of a host into a failure of the procs that were on it."""

    def __init__(self, mesh_name: str, targets: dict[int, list[Target]]) -> None:
        self._mesh_name = mesh_name
        self._targets = targets
        here = runtime.current()
        self.address = here.new_address()
        here.receivers[self.address[2]] = self
        for host, reason in list(here.lost_hosts.items()):
            self.host_lost(host, reason)

    def deliver(self, answers: list[Answer]) -> None:
        pass

    def host_lost(self, host: int, reason: str) -> None:
        here = runtime.current()
        if ranks := tuple(rank for _, rank in self._targets.get(host, [])):
            name = here.host_names.get(host, f"host {host}")
            here.report(MeshFailure(self._mesh_name, ranks, name, reason, host_lost=True))


def this_host() -> HostMesh:
    """The calling machine, as a mesh with no dimensions."""
    return HostMesh(Extent([], []), [runtime.current().host])
