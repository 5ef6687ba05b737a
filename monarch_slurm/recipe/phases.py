"""Computes each step's batch size and sample numbers from the recipe's phases."""

from monarch_slurm.recipe.schema import Recipe


def batch_sizes(recipe: Recipe) -> dict[str, int]:
    """Returns every global batch size of the run, by the name of the key that sets it."""
    return {"train.global_batch": recipe.train.global_batch} | {
        f"phases.{step}.global_batch": phase.global_batch
        for step, phase in recipe.phases.items()
        if phase.global_batch
    }


def batch_size_at(recipe: Recipe, step: int) -> int:
    """Returns the global batch size of this step."""
    phases = [phase for first, phase in sorted(recipe.phases.items()) if first <= step]
    sizes = [phase.global_batch for phase in phases if phase.global_batch]
    return sizes[-1] if sizes else recipe.train.global_batch


def sample_numbers_at(recipe: Recipe, step: int, samples_before: int) -> range:
    """Returns the numbers of the step's samples, given how many the earlier steps consumed."""
    phase = recipe.phases.get(step)
    first = samples_before + ((phase and phase.skip_samples) or 0)
    return range(first, first + batch_size_at(recipe, step))


def mixture_starts(recipe: Recipe, step: int = 0, samples: int = 0) -> dict[int, int]:
    """Returns the number of the first sample of each phase's mixture, by the phase's step.

    `step` and `samples` say where the run stands. They are needed because a run that began from
    another's checkpoint may not have consumed as many samples as its own recipe implies.
    """
    used, last, shift, size = 0, 0, 0, recipe.train.global_batch
    starts: dict[int, int] = {}
    for first in sorted({*recipe.phases, step + 1}):
        used, last = used + (first - 1 - last) * size, first - 1
        if first == step + 1:
            shift = samples - used
        if phase := recipe.phases.get(first):
            starts |= {first: used} if phase.mixture else {}
            used, size = used + (phase.skip_samples or 0), phase.global_batch or size
    return {first: max(start + shift, 0) for first, start in starts.items()}
