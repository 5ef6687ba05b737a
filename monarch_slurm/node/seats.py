"""Where the workers of this node sit. The agent works it out once, and each worker asks it."""

import os
from functools import cache
from pathlib import Path

from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.machine import Device, Machine
from monarch_slurm.rocm.sysfs import MalformedError
from monarch_slurm.rocm.topology import read_machine
from monarch_slurm.rocm.visibility import masked, without_double_masks


def granted_here(recipe: Recipe) -> list[Device]:
    """The GPUs that this node's workers see, in torch's order. None if the tree is malformed."""
    machine, _ = _machine_at(recipe.cluster.sysfs)
    return [machine.gpus[index] for index in masked(machine, _worker_variables(recipe))]


@cache
def _machine_at(sysfs: str) -> tuple[Machine, str | None]:
    """With what kept it from being read."""
    try:
        return read_machine(Path(sysfs)), None
    except MalformedError as error:
        return Machine(), str(error)


def _worker_variables(recipe: Recipe) -> dict[str, str]:
    merged = without_double_masks(os.environ, rocm=True) | recipe.env
    return {name: value for name, value in merged.items() if value is not None}
