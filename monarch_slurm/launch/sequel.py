"""A run that starts from one that it also waits for: its job takes the checkpoint, not `submit`."""

import os
import sys
from dataclasses import replace

from monarch_slurm import events
from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.errors import InputError
from monarch_slurm.journal import Journal
from monarch_slurm.launch.branching import StartCheckpoint, model_misfits
from monarch_slurm.launch.origin import LaunchOrigin
from monarch_slurm.launch.preflight import Launch, check_launch, rundir_of
from monarch_slurm.recipe.frozen import adopt_frozen_code
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.report import aftermath
from monarch_slurm.report.history import RunState
from monarch_slurm.rundir import RunDir
from monarch_slurm.stored import StoredRecipe


def check_queued_launch(recipe: Recipe, nodes: int, origin: LaunchOrigin | None = None) -> Launch:
    """As `check_launch`, but a checkpoint that has yet to be saved is left for `install_awaited_checkpoint`."""
    parent = _awaited_parent(recipe)
    if parent is None or RunState.read(parent).state == "completed":
        return check_launch(recipe, nodes, origin=origin)
    if list_checkpoints(rundir_of(recipe)):
        if (launch := check_launch(recipe, nodes, origin=origin)).branch:
            raise InputError(
                f"run.start_from: {launch.rundir} already holds another run's checkpoint. "
                "Choose another run.dir."
            )
        return launch
    launch = check_launch(_starting_from(recipe, None), nodes, origin=origin)
    _warn_of_misfits(launch.stored, parent)
    stored = _starting_from(launch.stored.recipe, recipe.run.start_from)
    return replace(
        launch,
        stored=replace(launch.stored, recipe=stored),
        freeze=replace(launch.freeze, record=replace(launch.freeze.record, recipe=recipe)),
    )


def install_awaited_checkpoint(rundir: RunDir, history: RunState) -> None:
    """In the run's job, before it trains. A checkpoint that does not fit ends the run."""
    stored = StoredRecipe.read(rundir)
    recipe = stored.recipe
    try:
        if _awaited_parent(recipe) and (
            branch := StartCheckpoint.wanted_by(recipe, rundir, history)
        ):
            if not recipe.run.runs_user_code and branch.step > recipe.train.steps:
                raise InputError(
                    f"train.steps is {recipe.train.steps}, but run.start_from has already "
                    f"reached step {branch.step}. Raise it."
                )
            adopt_frozen_code(str(rundir))  # the check imports a task
            branch.check(stored)
            branch.install(rundir)
    except (InputError, OSError) as error:
        ending = events.Finished(state="failed", error=str(error))
        Journal.claim(rundir, history.record, ending)
        aftermath.announce(rundir, ending, stay=True)


def _warn_of_misfits(ours: StoredRecipe, parent: RunDir) -> None:
    """No refusal, as the other run may yet be started anew with another recipe."""
    try:
        theirs = StoredRecipe.read(parent)
    except InputError:
        return
    misfits = [*model_misfits(ours, theirs)]
    steps, their_steps = ours.recipe.train.steps, theirs.recipe.train.steps
    if steps < their_steps and not ours.recipe.run.runs_user_code:
        misfits.append(f"train.steps is {steps}, and counts that run's {their_steps} too")
    if misfits:
        print(
            f"warning: as {parent} is now, this run will fail when it starts: "
            f"{'; '.join(misfits)}. Cancel it, and make the recipe agree with that run's.",
            file=sys.stderr,
        )


def _awaited_parent(recipe: Recipe) -> RunDir | None:
    if not recipe.run.start_from:
        return None
    named = os.path.realpath(recipe.run.start_from)
    for other in map(RunDir, recipe.run.after):
        if named in [os.path.realpath(path) for path in (other.path, other.checkpoints)]:
            return other
    return None


def _starting_from(recipe: Recipe, start: str | None) -> Recipe:
    return replace(recipe, run=replace(recipe.run, start_from=start))
