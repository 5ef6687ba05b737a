"""Where the workers of this node sit. The agent works it out once, and each worker asks it.

What the controller asks of each agent about its node. These functions run in the agent.
"""

import re
import threading
from dataclasses import asdict
from functools import cache
from typing import Any, TypeAlias

from monarch_slurm.actor import RELAY_PROC, ActorError, current_runtime, run_on_procs
from monarch_slurm.actor.host import current_relay
from monarch_slurm.errors import InputError
from monarch_slurm.node.health_check import quick_check
from monarch_slurm.node.placement import Placement, bind, plan_placements
from monarch_slurm.node.sensors import NodeReading, read_sensors
from monarch_slurm.node.versions import read_versions
from monarch_slurm.recipe.parallel_dims import ParallelDims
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
    agent = (current_runtime().host, RELAY_PROC)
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


NodeDescription: TypeAlias = dict[str, Any]

_TUNING = re.compile(
    r"([NR]CCL|GLOO|HSA|HIP|ROCR|ROCM|CUDA|GPU|FI|UCX|OMP|MKL|MIOPEN|TRITON|(PY)?TORCH\w*)_\w+"
)
_SECRET = re.compile(r"TOKEN|SECRET|PASSWORD|CREDENTIAL|KEY$")

_recipe: Recipe


def begin(recipe: Recipe) -> None:
    """So that the recipe need not come with every request."""
    global _recipe
    _recipe = recipe


@cache  # or a new controller would wait for it again
def check() -> str | None:
    return quick_check(_recipe, _worker_environment()) if _recipe.cluster.quick_check else None


def sensors() -> NodeReading | None:
    return read_sensors(_recipe)


def describe() -> NodeDescription:
    """The versions, seats and tuning variables of this node's workers."""
    return {
        "versions": read_versions(_recipe),
        "seats": [*map(asdict, seats_given())],
        "environment": {
            name: value
            for name, value in sorted(_worker_environment().items())
            if _TUNING.fullmatch(name) and not _SECRET.search(name)
        },
    }


def _worker_environment() -> dict[str, str]:
    relay = current_relay()
    assert relay and relay.settings.environment is not None
    return dict(relay.settings.environment)
