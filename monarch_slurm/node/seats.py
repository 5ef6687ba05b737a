"""Where the workers of this node sit. The agent works it out once, and each worker asks it."""

import threading

from monarch_slurm.actor import ActorError, runtime
from monarch_slurm.actor.calls import run_on_procs
from monarch_slurm.actor.messages import RELAY_PROC
from monarch_slurm.errors import InputError
from monarch_slurm.node.binding import bind
from monarch_slurm.node.placing import Placement, plan_placements
from monarch_slurm.recipe.layout import ParallelDims
from monarch_slurm.recipe.schema import Recipe

_plans: dict[str, list[Placement]] = {}
_given: list[Placement] = []
_planning = threading.Lock()  # all of a node's workers ask at once


def placements_here(
    recipe: Recipe, count: int, layout: ParallelDims | None, gpus: int | None = None
) -> list[Placement]:
    """In an agent: the seats of its machine's `count` workers.

    `gpus` is how many torch finds there, or 0 for a run on CPUs. None takes the tree's word.
    """
    key = repr((recipe.cluster, recipe.env, count, layout, gpus))
    with _planning:
        if key not in _plans:
            _plans[key] = plan_placements(recipe, count, layout, gpus)
        _given[:] = _plans[key]
        return list(_plans[key])


def seats_given() -> list[Placement]:
    """In an agent: those that its workers last asked for."""
    with _planning:
        return list(_given)


def place_worker(
    recipe: Recipe, count: int, layout: ParallelDims | None, gpus: int, slot: int
) -> Placement:
    """In a worker: asks its agent, prints any warning, and binds itself."""
    agent = (runtime.current_runtime().host, RELAY_PROC)
    try:
        seat = run_on_procs([agent], placements_here, recipe, count, layout, gpus).get()[0][slot]
    except ActorError as error:
        if isinstance(error.exception, InputError):
            raise error.exception from None
        raise
    if seat.warning:
        print(f"Warning: {seat.warning}")
    bind(seat)
    return seat
