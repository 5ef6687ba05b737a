"""Turns `train.epochs` into `train.steps` at launch, so that everything after it counts steps."""

import contextlib
import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import Manifest, Position
from monarch_slurm.data.dataset import TokenDataset
from monarch_slurm.errors import CheckpointError, InputError
from monarch_slurm.launch.start_from import StartCheckpoint
from monarch_slurm.recipe.phases import batch_size_at, mixture_starts, step_reaching
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.run.stored_recipe import StoredRecipe


def with_steps_of_epochs(
    found: StoredRecipe,
    earlier: StoredRecipe | None,
    checkpoints: Sequence[Checkpoint],
    start_from: StartCheckpoint | None,
    inputs: Path,
) -> StoredRecipe:
    """Fill in the steps that `train.epochs` amounts to, and the size of the last batch.

    `earlier` saved the `checkpoints`, and `inputs` holds the files that this launch has made.
    """
    saved_step = max((checkpoint.step for checkpoint in checkpoints), default=0)
    # A short batch that the run has trained stays short, in case a recovery goes back before it.
    before = earlier.recipe.train.short_batches if earlier else []
    past = [[step, size] for step, size in before if step <= saved_step]
    recipe = replace(found.recipe, train=replace(found.recipe.train, short_batches=past))
    if recipe.train.epochs is None:
        return replace(found, recipe=recipe)
    if start_from and start_from.reads_other_samples(found):
        raise InputError(
            "train.epochs counts the samples of run.start_from too, and that run had other data or "
            "another seed. Set train.steps, or export that run and name it in model.init_from."
        )
    position = start_from.manifest.position if start_from else _newest_position(checkpoints)
    samples = None if recipe.run.task else TokenDataset(recipe, found.corpus, inputs)
    per_epoch = samples.per_epoch if samples else _per_epoch_of_task(recipe, earlier)
    total = max(math.floor(Fraction(str(recipe.train.epochs)) * per_epoch), 1)
    if total < position.samples:
        reached = "run.start_from" if start_from else recipe.run.dir
        raise InputError(
            f"train.epochs is {recipe.train.epochs:g}, but {reached} has already reached epoch "
            f"{position.samples / per_epoch:g}. Raise it, or start a new run with another run.dir."
        )
    steps, last_size = step_reaching(recipe, total, position.step, position.samples)
    if not steps:
        raise InputError("phases.1.skip_samples skips all of train.epochs. Lower it.")
    is_short = 0 < last_size < batch_size_at(recipe, steps)
    train = replace(
        recipe.train,
        steps=steps,
        samples_per_epoch=per_epoch,
        short_batches=[*past, [steps, last_size]] if is_short else past,
    )
    found = replace(found, recipe=replace(recipe, train=train))
    note = f"train.epochs={train.epochs:g} is {steps:,} steps, with {per_epoch:,} samples an epoch."
    if samples and len(found.corpus.sources) > 1:
        note += f" {_passes(found, samples, position, total)}"
    print(f"note: {note}", file=sys.stderr)
    return found


def _newest_position(checkpoints: Sequence[Checkpoint]) -> Position:
    """Where the run stands. Any checkpoint leads to the same steps, so a damaged one is skipped."""
    for checkpoint in reversed(checkpoints):
        with contextlib.suppress(CheckpointError):
            return Manifest.read(checkpoint.path).position
    return Position()


def _per_epoch_of_task(recipe: Recipe, earlier: StoredRecipe | None) -> int:
    """Count the task's training samples, unless an earlier launch has. The workers count again."""
    from monarch_slurm.train.task import count_training_samples

    if earlier and earlier.recipe.train.samples_per_epoch:
        return earlier.recipe.train.samples_per_epoch
    try:
        return count_training_samples(recipe)
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(
            "train.epochs needs the length of the task's dataset() before the run starts, and here "
            f"the task raised {type(error).__name__}: {error}. Mend that, or if the task works "
            "only on compute nodes, set train.steps instead."
        ) from None


def _passes(found: StoredRecipe, samples: TokenDataset, position: Position, total: int) -> str:
    """Say how often each source is read, since the weights decide that."""
    starts = mixture_starts(found.recipe, position.step, position.samples)
    samples.start_mixtures_at(starts | dict(position.mixture_starts))
    pairs = zip(found.corpus.sources, samples.epochs_by_source(total), strict=True)
    passes = [f"{source.name.partition(': ')[2] or source.name} {n:.2f}" for source, n in pairs]
    return f"The epochs of each source: {', '.join(passes)}."
