"""`context()` and `current_rank()`: which actor is running, and where its message was sent."""

from dataclasses import dataclass

from monarch_slurm.actor.instance import Instance
from monarch_slurm.actor.proc_mesh import ProcMesh, this_proc
from monarch_slurm.actor.runtime import current_runtime
from monarch_slurm.actor.shape import Extent, Point
from monarch_slurm.actor.supervision import actor_scope, current_owner
from monarch_slurm.actor.transport.messages import NO_SHAPE


class ActorInstance:
    """The running actor, or the main program, as its own code sees it."""

    def __init__(self) -> None:
        self._owner = owner = current_owner()
        self.proc = this_proc()
        self.proc_mesh: ProcMesh = owner.procs if isinstance(owner, Instance) else self.proc
        self.rank = Point(owner.rank if isinstance(owner, Instance) else 0, self.proc_mesh.extent)
        """Its position in the whole mesh that was spawned, which never changes."""
        self.name = owner.name
        self.actor_id = f"{owner.name}[{self.rank.rank}]@{current_runtime().host_name}"

    def _instance(self) -> Instance:
        if not isinstance(self._owner, Instance):
            raise RuntimeError("This is the main program, not an actor. Use sys.exit to end it.")
        return self._owner

    def stop(self, reason: str | None = None) -> None:
        """Stops the actor cleanly, after the messages that have already arrived."""
        self._instance().stop()

    def abort(self, reason: str | None = None) -> None:
        """Fails the actor. Pending calls raise, and its owner is told."""
        self._instance().fail(f"it aborted: {reason or 'no reason was given'}")

    kill = abort


@dataclass(frozen=True)
class Context:
    """The running actor, and its rank for the message that it is handling."""

    actor_instance: ActorInstance
    message_rank: Point


def context() -> Context:
    """Returns the context of the calling code. It works in the main program too."""
    return Context(ActorInstance(), current_rank())


def current_rank() -> Point:
    """Returns this actor's position in the mesh or slice that the current message was sent to."""
    _, rank, shape = actor_scope.get() or (None, 0, NO_SHAPE)
    return Point(rank, Extent(*shape))


def current_size() -> dict[str, int]:
    """Returns the dimensions of the mesh or slice that the current message was sent to."""
    return dict(current_rank().extent)


def current_actor_name() -> str:
    """Returns an id of the running actor, which includes its rank and its host."""
    return ActorInstance().actor_id
