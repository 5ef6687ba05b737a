"""Judges whether the run directory can be written, and has room for the checkpoints."""

import shutil

from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.doctor.findings import Finding, broken, gib, ok, warning
from monarch_slurm.planning.device import parameter_count
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rundir import RunDir, nearest_existing, try_writing


def check_storage(rundir: RunDir, sized: Recipe | None) -> Finding:
    """Check that the run directory can be written, and has room if the model's size is known."""
    nearest = nearest_existing(rundir.path)
    try:
        try_writing(nearest)
        free = shutil.disk_usage(nearest).free
    except OSError as error:
        text = f"cannot write to {rundir}: {error.strerror}"
        return broken("run.dir", text, rundir.advice_on(error))
    if sized is None:
        return ok("storage", f"{gib(free)} free at {nearest}; the checkpoints' size is not known")
    return judge_room(sized, free, len(list_checkpoints(rundir)))


def judge_room(recipe: Recipe, free: int, present: int) -> Finding:
    """Compare the free bytes with what the checkpoints need, beyond the `present` ones."""
    # In fp32: the weights and AdamW's moments, and with DiLoCo the outer weights and momentum.
    size = 4 * (5 if recipe.is_diloco else 3) * parameter_count(recipe.model)
    every = recipe.checkpoint.keep_every
    # An old checkpoint is deleted only after the new one is complete.
    count = recipe.checkpoint.keep + 1 + (recipe.train.steps // every if every else 0)
    text = f"{gib(free)} free, for {count} checkpoints of {gib(size)}"
    if free >= size * max(count - present, 1):
        return ok("storage", f"{text}. Quotas are not seen")
    fits_but_for_milestones = free >= size * max(recipe.checkpoint.keep + 1 - present, 1)
    level = warning if fits_but_for_milestones else broken
    fix = "Free some space, lower checkpoint.keep or raise checkpoint.keep_every."
    return level("storage", f"only {text}", fix)
