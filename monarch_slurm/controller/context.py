"""What the parts of the controller are given to work with. No part changes any of it."""

from collections.abc import Callable
from dataclasses import dataclass

from monarch_slurm.controller.timing import Clock, Timeouts
from monarch_slurm.controller.worker_pool import WorkerPool
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.recovery.observations import Observation
from monarch_slurm.run.state import RunState
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.journal import Journal


@dataclass(frozen=True)
class ControllerContext:
    """The run, the cluster and the clock."""

    rundir: RunDir
    stored: StoredRecipe
    state: RunState
    """The journal's owner keeps it up to date."""
    journal: Journal
    pool: WorkerPool
    on_slurm: bool
    clock: Clock
    timeouts: Timeouts

    @property
    def recipe(self) -> Recipe:
        return self.stored.recipe

    def run_seconds(self) -> float:
        """The age of the run, without the pauses between its launches."""
        return max(self.state.elapsed_seconds(self.clock.timestamp()), 0)


@dataclass(frozen=True)
class GenerationContext(ControllerContext):
    """The same, for the parts that last for only one start of the workers."""

    generation: int
    report: Callable[[Observation], None]
    """Passes an observation to the controller's loop, from any thread."""

    def require_current(self) -> None:
        """End the generation's thread if the controller has given the generation up."""
        self.pool.require_owner(self.generation)


class CannotTrainError(Exception):
    """Ends a generation, with what the controller is to hear of it."""

    def __init__(self, observation: Observation) -> None:
        self.observation = observation
