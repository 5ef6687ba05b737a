"""What the controller can observe: any event of the journal, or one of the classes here.

The classes here are never stored: `policy.interpret` first decides which event each amounts to.
"""

from typing import NamedTuple, TypeAlias

from monarch_slurm.rundir.events import Event, InterruptionCause


class JobSignalled(NamedTuple):
    """The job has had a signal, and Slurm has not yet been asked why."""

    reached_workers: bool


class JobEnding(NamedTuple):
    """The allocation is about to be taken away."""

    cause: InterruptionCause


class DrainOrdered(NamedTuple):
    """The generation has been told to save and halt."""

    step: int
    is_working: bool
    """False if its workers are still starting."""
    follows_restart: bool


class Halted(NamedTuple):
    """The workers have done every step and save that they were given, and get no more."""

    step: int
    is_early: bool
    """Whether steps remain to be trained."""
    is_draining: bool
    save_problem: str | None = None
    joining: tuple[int, ...] = ()
    leaving: tuple[int, ...] = ()


class UserCodeExited(NamedTuple):
    """Every process of the user's script or program has exited without an error."""

    step: int


class WorkersStuck(NamedTuple):
    """Workers on this node are still there after they were killed."""

    node: int
    host: str


class MeshDoesNotFit(NamedTuple):
    """No mesh that the recipe allows fits on the nodes that are left."""

    nodes: int


class NodeCheckFailed(NamedTuple):
    """A node failed the quick check that comes before training."""

    node: int
    host: str
    problem: str
    have_others_failed_too: bool
    """True if the generation has several nodes, and all of them failed."""


Observation: TypeAlias = (
    Event
    | JobSignalled
    | JobEnding
    | DrainOrdered
    | Halted
    | UserCodeExited
    | WorkersStuck
    | MeshDoesNotFit
    | NodeCheckFailed
)
