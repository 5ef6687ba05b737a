"""What code can learn about the actor that it runs in, and the message that is being handled."""

from dataclasses import dataclass

from monarch_slurm.actor.instance import Instance
from monarch_slurm.actor.proc_mesh import ProcMesh, this_proc
from monarch_slurm.actor.runtime import current_runtime
from monarch_slurm.actor.shape import Extent, Point
from monarch_slurm.actor.supervision import actor_scope, current_owner
from monarch_slurm.actor.transport.messages import NO_SHAPE


class ActorInstance:
    """The actor itself, or the main program."""

    def __init__(self) -> None:
        self._owner = owner = current_owner()
        self.proc = this_proc()
        self.proc_mesh: ProcMesh = owner.procs if isinstance(owner, Instance) else self.proc
        self.rank = Point(owner.rank if isinstance(owner, Instance) else 0, self.proc_mesh.extent)
        """Its fixed place in the mesh that was spawned."""
        self.name = owner.name
        self.actor_id = f"{owner.name}[{self.rank.rank}]@{current_runtime().host_name}"

    def _instance(self) -> Instance:
        if not isinstance(self._owner, Instance):
            raise RuntimeError("This is the main program, not an actor. Use sys.exit to end it.")
        return self._owner

    def stop(self, reason: str | None = None) -> None:
        """Stop cleanly, after the messages that have already arrived."""
        self._instance().stop()

    def abort(self, reason: str | None = None) -> None:
        """Fail: pending calls raise, and the owner is told."""
        self._instance().fail(f"it aborted: {reason or 'no reason was given'}")

    kill = abort


@dataclass(frozen=True)
class Context:
    actor_instance: ActorInstance
    message_rank: Point


def context() -> Context:
    return Context(ActorInstance(), current_rank())


def current_rank() -> Point:
    """This actor's place in the mesh, or slice, that the current message was sent to."""
    _, rank, shape = actor_scope.get() or (None, 0, NO_SHAPE)
    return Point(rank, Extent(*shape))


def current_size() -> dict[str, int]:
    """The dimensions of the mesh, or slice, that the current message was sent to."""
    return dict(current_rank().extent)


def current_actor_name() -> str:
    return ActorInstance().actor_id
