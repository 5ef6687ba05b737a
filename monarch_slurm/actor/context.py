"""What an endpoint can learn about the message that it is handling."""

from contextvars import ContextVar

from monarch_slurm.actor.shape import Extent, Point

message_rank: ContextVar[Point] = ContextVar("message_rank")


def current_rank() -> Point:
    """This actor's place in the mesh, or slice, that the current message was sent to."""
    return message_rank.get(Point(0, Extent([], [])))


def current_size() -> dict[str, int]:
    """The dimensions of the mesh, or slice, that the current message was sent to."""
    return dict(current_rank().extent)
