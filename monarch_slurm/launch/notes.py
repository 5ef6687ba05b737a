"""What a launch allows, but says aloud, as it is seldom meant."""

from collections.abc import Iterator

from monarch_slurm.recipe.keys import KEYS
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.slurm.script import syntax_problem

_EASILY_LOST = [*(name for name in KEYS if name.startswith("optimizer.")), "checkpoint.keep_every"]


def notes_on(recipe: Recipe, before: Recipe | None, saved_step: int) -> Iterator[str]:
    """`before` is the recipe of the last launch, if that left checkpoints."""
    if not recipe.run.runs_user_code:
        yield from _on_schedules(recipe, saved_step)
    if before:
        yield from _on_changes(before, recipe, saved_step)
    if recipe.run.hook and (problem := syntax_problem(recipe.run.hook)):
        yield f"run.hook is not valid shell, so it will fail: {problem}"


def _on_schedules(recipe: Recipe, saved_step: int) -> Iterator[str]:
    steps, length = recipe.train.steps, recipe.optimizer.schedule_steps or 0
    if saved_step == steps:
        yield f"the run has already reached step {steps}. Raise train.steps to train on."
    elif length < steps:
        yield (
            f"the learning rate's schedule ends at step {length}. To stretch it, set "
            f"optimizer.schedule_steps={steps}."
        )
    elif recipe.optimizer.warmup_steps >= length:
        yield "optimizer.warmup_steps is not below train.steps, so the rate never decays."
    if late := [step for step in recipe.phases if step > steps]:
        yield f"the phase of step {late[0]} lies beyond train.steps."
    if not (recipe.checkpoint.every_steps or recipe.checkpoint.every_seconds):
        yield "no checkpoints are scheduled, so a requeue after a crash redoes the whole job."


def _on_changes(before: Recipe, recipe: Recipe, saved_step: int) -> Iterator[str]:
    """What was given to `resume` is not in the recipe file, and so is easily lost."""
    for name in _EASILY_LOST:
        was, now = ("null" if (v := KEYS[name].of(r)) is None else v for r in (before, recipe))
        if was != now:
            yield f"{name} was {was} and is now {now}."
    if recipe.run.start_from not in (None, before.run.start_from):
        yield "run.start_from is ignored, as the run has checkpoints of its own."
    for step, phase in before.phases.items():
        if step > saved_step and step not in recipe.phases:
            yield f"the last launch's phase of step {step} ({phase.describe()}) is dropped."
