"""Where the workers of this node sit. The agent works it out once, and each worker asks it."""

import threading

from monarch_slurm.actor import ActorError, runtime
from monarch_slurm.actor.calls import run_in
from monarch_slurm.actor.messages import RELAY_PROC
from monarch_slurm.errors import InputError
from monarch_slurm.node.binding import bind
from monarch_slurm.node.placing import Seat, plan_seats
from monarch_slurm.recipe.layout import Layout
from monarch_slurm.recipe.schema import Recipe

_plans: dict[str, list[Seat]] = {}
_given: list[Seat] = []
_planning = threading.Lock()  # all of a node's workers ask at once


def seats_here(
    recipe: Recipe, count: int, layout: Layout | None, gpus: int | None = None
) -> list[Seat]:
    """In an agent: the seats of its machine's `count` workers.

    `gpus` is how many torch finds there, or 0 for a run on CPUs. None takes the tree's word.
    """
    key = repr((recipe.cluster, recipe.env, count, layout, gpus))
    with _planning:
        if key not in _plans:
            _plans[key] = plan_seats(recipe, count, layout, gpus)
        _given[:] = _plans[key]
        return list(_plans[key])


def seats_given() -> list[Seat]:
    """In an agent: those that its workers last asked for."""
    with _planning:
        return list(_given)


def take_seat(recipe: Recipe, count: int, layout: Layout | None, gpus: int, slot: int) -> Seat:
    """In a worker: asks its agent, prints any warning, and binds itself."""
    agent = (runtime.current().host, RELAY_PROC)
    try:
        seat = run_in([agent], seats_here, recipe, count, layout, gpus).get()[0][slot]
    except ActorError as error:
        if isinstance(error.exception, InputError):
            raise error.exception from None
        raise
    if seat.warning:
        print(f"Warning: {seat.warning}")
    bind(seat)
    return seat
