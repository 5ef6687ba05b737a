"""Meshes of processes, and the spawning and respawning of actors in them."""

import itertools
import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, cast

from monarch_slurm.actor import messages, runtime
from monarch_slurm.actor.actor_mesh import LOGGER, Actor, ActorMesh, Troupe
from monarch_slurm.actor.calls import Targets, ping_all, run_on_procs, targets_of
from monarch_slurm.actor.future import Future, run_in_background
from monarch_slurm.actor.marks import Method, describe_methods, is_async, read_methods
from monarch_slurm.actor.messages import RELAY_PROC, SERVICE, Address, ProcId
from monarch_slurm.actor.ownership import ActorCharge, ProcCharge, find_charge
from monarch_slurm.actor.payload import pack, pack_arguments, unsendable
from monarch_slurm.actor.shape import Extent, Mesh

if TYPE_CHECKING:
    from monarch_slurm.actor.host_mesh import HostMesh

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")


class ProcGrid(Sequence[ProcId]):
    """All the procs of one spawn, in a form whose size grows with the hosts only."""

    def __init__(self, name: str, hosts: Sequence[int], per_host: int) -> None:
        self.name = name
        self._hosts = hosts
        self._per_host = per_host

    def __getitem__(self, rank: Any) -> Any:
        position, local_rank = divmod(rank, self._per_host)
        return self._hosts[position], f"{self.name}/{local_rank}"

    def __iter__(self) -> Iterator[ProcId]:
        return itertools.product(self._hosts, [f"{self.name}/{n}" for n in range(self._per_host)])

    def __len__(self) -> int:
        return len(self._hosts) * self._per_host


class ProcMesh(Mesh[ProcId]):
    _charge: ProcCharge | None = None

    @property
    def proc_ids(self) -> list[ProcId]:
        """The procs' ids, in rank order."""
        return self._members

    def proc_id(self, rank: int) -> ProcId:
        """Returns the id of one proc, without listing them all."""
        return self._member(rank)

    @property
    def _name(self) -> str:
        """Of the spawn that made the procs."""
        return self._member(0)[1].rpartition("/")[0]

    @property
    def initialized(self) -> Future[bool]:
        """Ready when every process has started, and has run its bootstrap."""
        targets = targets_of(enumerate(self._members))
        return ping_all(targets, SERVICE, True)

    @property
    def host_mesh(self) -> "HostMesh":
        """The hosts of these procs, along `hosts`."""
        from monarch_slurm.actor.host_mesh import HostMesh

        hosts = list(dict.fromkeys(host for host, _ in self._members))
        return HostMesh(Extent(["hosts"], [len(hosts)]), hosts)

    def spawn(self, name: str, Class: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs) -> A:
        """Build an actor in every proc, and return their mesh at once. The caller owns it."""
        if not (isinstance(Class, type) and issubclass(Class, Actor)):
            raise ValueError(f"{Class!r} must be a subclass of Actor, as in spawn(name, Class).")
        methods = _checked_methods(Class)
        constructor = (lambda _: None) if Class.__init__ is object.__init__ else Class.__init__
        Method(Class.__name__, constructor, None).check(1 + len(args), kwargs)
        try:
            packed_class = pack(Class)
        except Exception as error:
            raise unsendable(
                f"The class {Class.__name__}, with the globals it uses,", error
            ) from error
        arguments = pack_arguments(Class.__name__, args, kwargs)
        here = runtime.current_runtime()
        actor, procs = here.unique_name(name), pickle.dumps(self)

        def start(targets: Targets, watch: Address) -> None:
            for host, on_host in targets.items():
                here.send(
                    messages.SpawnActors(
                        host, on_host, watch, actor, packed_class, arguments, procs
                    )
                )

        mesh: ActorMesh[A] = ActorMesh(self.extent, Troupe(actor, methods, self))
        mesh._charge = ActorCharge(self._name, actor, self._members, start)
        mesh._charge.begin()
        return cast(A, mesh)

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Stop the actors, and end the processes. Those that take over 10 s are killed."""
        return self._owned().stop()

    def kill(self) -> Future[None]:
        """End the processes at once, with no clean-up. That is no failure."""
        return self._owned().kill()

    def _owned(self) -> ProcCharge:
        if self._charge is None:
            raise ValueError(
                "A slice or a reference cannot be stopped. Stop what `spawn_procs` returned."
            )
        return self._charge

    async def __aenter__(self) -> Self:
        self._owned()
        return self

    async def __aexit__(self, *raised: object) -> None:
        await self.stop()

    async def logging_option(
        self,
        stream_to_client: bool = False,
        aggregate_window_sec: float | None = None,
        level: int = logging.INFO,
    ) -> None:
        """Set how long identical lines are collected, and the level of the actors' `logger`.

        Without `stream_to_client`, output stays in the rank logs, where there are any.
        """
        if aggregate_window_sec is not None and not stream_to_client:
            raise ValueError("aggregate_window_sec needs stream_to_client=True.")
        procs = self._members
        relays = {(host, RELAY_PROC) for host, _ in procs}
        await run_on_procs(relays, _set_streaming, procs, stream_to_client, aggregate_window_sec)
        await run_on_procs(procs, _set_level, level)


def _checked_methods(cls: type) -> bytes:
    is_async(cls)
    methods = describe_methods(cls)
    for name, method in read_methods(methods).items():
        if method.takes_port is not None and (hasattr(ActorMesh, name) or name == "extent"):
            raise ValueError(f"{method.title}: meshes have a `{name}` of their own. Rename it.")
    return methods


def _set_streaming(procs: list[ProcId], streaming: bool, window: float | None) -> None:
    here = runtime.current_runtime()
    assert here.relay
    here.relay.set_streaming({name for host, name in procs if host == here.host}, streaming, window)


def _set_level(level: int) -> None:
    logging.getLogger(LOGGER).setLevel(level)
    for instance in list(runtime.current_runtime().residents.instances.values()):
        if logger := vars(instance.actor or Actor()).get("logger"):
            logger.setLevel(level)


def this_proc() -> ProcMesh:
    """The calling process, as a mesh with no dimensions."""
    here = runtime.current_runtime()
    return ProcMesh(Extent([], []), [(here.host, here.proc)])


def respawn(mesh: Actor | ProcMesh) -> Future[None]:
    """Start the lost members of a mesh, or of a slice, afresh. Existing references reach them.

    An actor is built with its first arguments, in a new process if its own has died. Call this in
    the process that spawned the mesh. The future is ready when all members are up.
    """
    if not isinstance(mesh, ActorMesh | ProcMesh):
        raise TypeError(f"respawn takes a mesh of actors or of procs, not {mesh!r}.")
    charge = find_charge(mesh._name if isinstance(mesh, ProcMesh) else mesh._whole.name)
    if charge is None:
        raise ValueError(f"{mesh!r} was stopped, or was spawned by another process.")
    procs, restarted = set(mesh._members), set[ProcId]()
    home = find_charge(charge.proc_mesh) if isinstance(charge, ActorCharge) else None

    def restart() -> set[ProcId]:
        # A proc's loss is recorded before its actors', so theirs are read first.
        lost = {charge.procs[rank] for rank in charge.lost.copy()} & (procs - restarted)
        if home:
            home.restart(lost)
        started = charge.restart(lost)
        restarted.update(started)
        return started

    def await_all() -> None:
        """Ranks often die together, and not all may have been heard of yet."""
        while error := mesh.initialized.exception():
            if not restart() and (error := mesh.initialized.exception()):
                raise error

    restart()
    return run_in_background(await_all)
