"""The ways in which actors go wrong, as their callers and owners see them."""

import sys
from dataclasses import dataclass


class ActorError(Exception):
    """An endpoint raised `exception`. Its actor lives on."""

    def __init__(
        self, exception: BaseException, message: str, traceback: str, rank: int, host: str
    ) -> None:
        super().__init__(exception, message, traceback, rank, host)
        self.exception = exception
        self.message = message
        self.traceback = traceback
        self.rank = rank
        self.host = host

    def __str__(self) -> str:
        return f"{self.message}\n{self.traceback.rstrip()}"


class SupervisionError(RuntimeError):
    """A call involves an actor that has failed or was stopped."""


@dataclass(frozen=True)
class MeshFailure:
    """Some ranks of a mesh are lost. It goes to the mesh's owner."""

    mesh_name: str
    ranks: tuple[int, ...]
    host: str
    reason: str
    error: ActorError | None = None
    """What the actor raised, if that is why it failed."""
    host_lost: bool = False

    def report(self) -> str:
        return str(self)

    def __str__(self) -> str:
        return (
            f"Mesh {self.mesh_name} failed on {self.host}, crashed_ranks={list(self.ranks)}: "
            f"{self.reason}"
        )


def unhandled_fault_hook(failure: MeshFailure) -> None:
    """Gets the failures that nobody handled, on a thread of its own.

    Assign your own to `monarch_slurm.actor.unhandled_fault_hook`. If it returns, the failure is
    dropped; if it raises, the program ends with status 1.
    """
    sys.exit(1)
