"""The notes that a launch prints about settings that are legal but suspect."""

from collections.abc import Iterator

from monarch_slurm.recipe.keys import KEYS, unset_keys
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.slurm.sbatch import syntax_problem

_EASILY_LOST = [*(name for name in KEYS if name.startswith("optimizer.")), "checkpoint.keep_every"]


def notes_on(recipe: Recipe, before: Recipe | None, saved_step: int) -> Iterator[str]:
    """Warn of legal but suspect settings. `before` is the recipe that saved the checkpoints."""
    if not recipe.run.runs_user_code:
        yield from _on_schedules(recipe, saved_step)
    if before:
        yield from _on_changes(before, recipe, saved_step)
    if recipe.run.hook and (problem := syntax_problem(recipe.run.hook)):
        yield f"run.hook is not valid shell, so it will fail: {problem}"


def _on_schedules(recipe: Recipe, saved_step: int) -> Iterator[str]:
    steps, length = recipe.train.steps, recipe.optimizer.schedule_steps or 0
    key, warmup = recipe.train.length_key, recipe.optimizer.warmup_steps
    if saved_step == steps:
        yield f"the run has already reached step {steps}. Raise {key} to train on."
    elif length < steps and recipe.optimizer.schedule != "constant":
        yield (
            f"the learning rate's schedule ends at step {length}, and later steps train at "
            f"{recipe.optimizer.final_lr_fraction:.0%} of optimizer.lr. To stretch it, set "
            f"optimizer.schedule_steps={steps}."
        )
    advice = f"A usual choice is optimizer.warmup_steps={-(-steps // 10)}."
    if saved_step < steps <= warmup and warmup > 1:
        yield (
            f"the run has {steps} steps and its warm-up {warmup}, so the learning rate reaches "
            f"{steps / warmup:.0%} of optimizer.lr only at its end. {advice}"
        )
    elif not saved_step and warmup > steps / 5 and "optimizer.warmup_steps" in unset_keys(recipe):
        yield f"the default warm-up takes {warmup} of the run's {steps} steps. {advice}"
    if late := [step for step in recipe.phases if step > steps]:
        yield f"the phase of step {late[0]} lies beyond {key}."
    if not (recipe.checkpoint.every_steps or recipe.checkpoint.every_seconds):
        yield "no checkpoints are scheduled, so a requeue after a crash redoes the whole job."


def _on_changes(before: Recipe, recipe: Recipe, saved_step: int) -> Iterator[str]:
    """Point out settings that differ from the last launch, such as a lost `resume` override."""
    for name in _EASILY_LOST:
        values = KEYS[name].of(before), KEYS[name].of(recipe)
        was, now = ("null" if value is None else value for value in values)
        if was != now:
            yield f"{name} was {was} and is now {now}."
    steps, optimizer = recipe.train.steps, recipe.optimizer
    ends_early = saved_step < steps < min(before.train.steps, optimizer.schedule_steps or 0)
    if ends_early and optimizer.schedule != "constant" and not recipe.run.runs_user_code:
        yield (
            f"the run now ends at step {steps}, before its learning rate has decayed. To shorten "
            f"the schedule too, set optimizer.schedule_steps={steps}."
        )
    if recipe.data.validation_files != before.data.validation_files:
        yield "data.validation_files has changed, so the validation curve may jump at this step."
    if recipe.run.start_from not in (None, before.run.start_from):
        yield "run.start_from is ignored, as the run has checkpoints of its own."
    for step, phase in before.phases.items():
        if step > saved_step and step not in recipe.phases:
            yield f"the last launch's phase of step {step} ({phase.describe()}) is dropped."
