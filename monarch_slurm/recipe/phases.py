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
    """Returns the global batch size of this step. `train.short_batches` may cut its batch short."""
    phases = [phase for first, phase in sorted(recipe.phases.items()) if first <= step]
    sizes = [phase.global_batch for phase in phases if phase.global_batch]
    return sizes[-1] if sizes else recipe.train.global_batch


def sample_numbers_at(recipe: Recipe, step: int, samples_before: int) -> range:
    """Returns the numbers of the step's samples, given how many the earlier steps consumed."""
    phase = recipe.phases.get(step)
    first = samples_before + ((phase and phase.skip_samples) or 0)
    short = (size for short_step, size in recipe.train.short_batches if short_step == step)
    return range(first, first + next(short, batch_size_at(recipe, step)))


def first_batches(recipe: Recipe, step: int, samples: int) -> dict[int, range]:
    """Maps the step after `step`, and each later one at which the batches change, to its batch.

    `samples` is how many the steps up to `step` consumed. Between the steps that are returned,
    batches of the same size follow each other.
    """
    shorts = [short_step + n for short_step, _ in recipe.train.short_batches for n in (0, 1)]
    last = step + 1
    batches = {last: sample_numbers_at(recipe, last, samples)}
    for first in sorted(first for first in {*recipe.phases, *shorts} if first > step + 1):
        used = batches[last].start + (first - last) * len(batches[last])
        batches[first], last = sample_numbers_at(recipe, first, used), first
    return batches


def step_reaching(recipe: Recipe, total: int, step: int, samples: int) -> tuple[int, int]:
    """Returns the last step that has samples numbered below `total`, and how many it has.

    `step` and `samples` say where the run stands. If no later step has any, that is `(step, 0)`.
    """
    found, batches = (step, 0), first_batches(recipe, step, samples)
    for (first, batch), end in zip(batches.items(), [*batches, None][1:], strict=True):
        if batch.start < total:
            further = (total - 1 - batch.start) // len(batch)
            further = min(further, end - 1 - first) if end else further
            found = first + further, min(total - batch.start - further * len(batch), len(batch))
    return found


def mixture_starts(recipe: Recipe, step: int = 0, samples: int = 0) -> dict[int, int]:
    """Returns the number of the first sample of each phase's mixture, by the phase's step.

    `step` and `samples` say where the run stands. They are needed because a run that began from
    another's checkpoint may not have consumed as many samples as its own recipe implies.
    """
    used, last, shift, size = 0, 0, 0, recipe.train.global_batch
    starts: dict[int, int] = {}
    for first in sorted({*recipe.phases, step + 1}):
        cut = sum(size - kept for at, kept in recipe.train.short_batches if last < at < first)
        used, last = used + (first - 1 - last) * size - cut, first - 1
        if first == step + 1:
            shift = samples - used
        if phase := recipe.phases.get(first):
            starts |= {first: used} if phase.mixture else {}
            used, size = used + (phase.skip_samples or 0), phase.global_batch or size
    return {first: max(start + shift, 0) for first, start in starts.items()}
