"""Checks `run.after` at launch, and waits for those runs when there is no queued job to hold.

If `run.start_from` names one of the awaited runs, its checkpoint does not exist at submission, so
the job takes it when it starts. `run/waiting.py` releases a held job.
"""

import contextlib
import os
import sys
import time
from dataclasses import replace

from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.errors import InputError, MonarchSlurmError
from monarch_slurm.frozen_code import adopt_frozen_code
from monarch_slurm.launch.preflight import Launch, check_launch, rundir_of
from monarch_slurm.launch.record import LaunchOrigin, LaunchRecord, launch_folder
from monarch_slurm.launch.start_from import StartCheckpoint, model_misfits, optimizer_misfits
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.run import waiting
from monarch_slurm.run.finish import finish_run
from monarch_slurm.run.reconcile import CachedSlurmQuery, poll_pause, reconcile
from monarch_slurm.run.state import RunState
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.job import SlurmJob

_POLL_SECONDS = 0.5


def unfinished_others(recipe: Recipe) -> list[RunDir]:
    """The runs of `run.after` that have yet to complete. Raises InputError if one never could."""
    rundir, others = rundir_of(recipe), []
    already_awaited = _already_awaited(rundir) if recipe.run.after else set()
    for other in map(RunDir, dict.fromkeys(recipe.run.after)):
        if _is_same(other, rundir):
            raise InputError(f"run.after: {other} is this run, which cannot wait for itself.")
        if str(other) in already_awaited:
            continue  # the other may have been extended or rewound since
        if not other.journal.is_dir():
            if RunState.read(rundir).generations:
                continue  # this run has already started, so the other may have been deleted
            if other.holds_runs():
                raise InputError(f"run.after: {other} is a folder of runs. List its runs instead.")
            raise InputError(
                f"run.after: {other} is not a run directory. Check the path, or submit that first."
            )
        state = reconcile(other).state
        if fate := waiting.NEVER_COMPLETES.get(state):
            raise InputError(
                f"run.after: {other} {fate}. Start that run again first, "
                "or do without it: run.after=null."
            )
        if state != "completed":
            _refuse_cycle(rundir, other)
            others.append(other)
    return others


def _already_awaited(rundir: RunDir) -> set[str]:
    """The runs that `run.after` named in the launches started since the run last completed."""
    named: set[str] = set()
    for epoch in RunState.read(rundir).started_launches:
        with contextlib.suppress(InputError):
            named.update(LaunchRecord.read(launch_folder(rundir, epoch)).recipe.run.after)
    return named


def wait_for_others(recipe: Recipe, origin: LaunchOrigin | None = None) -> None:
    """Wait in the foreground, before the directory is claimed, until `run.after` is satisfied."""
    others = unfinished_others(recipe)
    if others and SlurmJob.from_environment():
        raise InputError(
            f"run.after: {others[0]} has not completed, and waiting here would hold the job's "
            "nodes. Use `monarch-slurm submit`, which waits in the queue."
        )
    if others and not recipe.run.start_from:
        # A mistake is better found now than after the wait.
        check_launch(recipe, recipe.cluster.all_nodes, origin=origin)
    shown: dict[RunDir, str] = {}
    ask_slurm = CachedSlurmQuery()
    while others:
        for other in list(others):
            is_deleted = waiting.is_deleted(other)
            state = "deleted" if is_deleted else reconcile(other, ask_slurm=ask_slurm).state
            if fate := waiting.NEVER_COMPLETES.get(state):
                raise MonarchSlurmError(f"run.after: {other} {fate}, so this did not start.")
            if state == "completed":
                others.remove(other)
            elif shown.get(other) != state:
                print(f"Waiting for {other}, which is {state}.", flush=True)
            shown[other] = state
        time.sleep(max((poll_pause(other, _POLL_SECONDS) for other in others), default=0))


def _refuse_cycle(rundir: RunDir, first: RunDir) -> None:
    chains, seen = [[first]], set()
    for chain in chains:
        for other in waiting.awaited_runs(chain[-1], RunState.read(chain[-1])):
            if _is_same(other, rundir):
                circle = " waits for ".join(map(str, [rundir, *chain, rundir]))
                raise InputError(f"run.after: none could ever start if {circle}. Drop one wait.")
            if other.path not in seen:
                seen.add(other.path)
                chains.append([*chain, other])


def _is_same(one: RunDir, other: RunDir) -> bool:
    return os.path.realpath(one.path) == os.path.realpath(other.path)


def check_queued_launch(recipe: Recipe, nodes: int, origin: LaunchOrigin | None = None) -> Launch:
    """Check a launch like `check_launch`, except for a checkpoint that is not saved yet."""
    parent = _awaited_parent(recipe)
    if parent is None or RunState.read(parent).state == "completed":
        return check_launch(recipe, nodes, origin=origin)
    if list_checkpoints(rundir_of(recipe)):
        if (launch := check_launch(recipe, nodes, origin=origin)).start_from:
            raise InputError(
                f"run.start_from: {launch.rundir} already holds another run's checkpoint. "
                "Choose another run.dir."
            )
        return launch
    if recipe.train.epochs:
        raise InputError(
            f"train.epochs counts the samples of run.start_from too, and {parent} has not ended "
            "yet. Set train.steps instead, or submit this run once that one has completed."
        )
    launch = check_launch(_starting_from(recipe, None), nodes, origin=origin)
    _warn_of_misfits(launch.stored, parent)
    stored = _starting_from(launch.stored.recipe, recipe.run.start_from)
    return replace(
        launch,
        stored=replace(launch.stored, recipe=stored),
        freeze=replace(launch.freeze, record=replace(launch.freeze.record, recipe=recipe)),
    )


def install_awaited_checkpoint(rundir: RunDir, run_state: RunState) -> None:
    """Install the awaited run's checkpoint as the job starts. Fail the run if it does not fit."""
    stored = StoredRecipe.read(rundir)
    recipe = stored.recipe
    try:
        start = _awaited_parent(recipe) and StartCheckpoint.wanted_by(recipe, rundir, run_state)
        if start:
            adopt_frozen_code(str(rundir))  # the check imports a task
            start.check(stored)
            start.install(rundir)
    except (InputError, OSError) as error:
        finish_run(rundir, run_state.record, "failed", str(error), stay=True)


def _warn_of_misfits(ours: StoredRecipe, parent: RunDir) -> None:
    """Warn if the recipe does not fit `parent`. It is no error, as `parent` may be relaunched."""
    try:
        theirs = StoredRecipe.read(parent)
    except InputError:
        return
    misfits = [*optimizer_misfits(ours.recipe, theirs.recipe), *model_misfits(ours, theirs)]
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
    """The run that both `run.start_from` and `run.after` name, if there is one."""
    if not recipe.run.start_from:
        return None
    named = os.path.realpath(recipe.run.start_from)
    for other in map(RunDir, recipe.run.after):
        if named in [os.path.realpath(path) for path in (other.path, other.checkpoints)]:
            return other
    return None


def _starting_from(recipe: Recipe, start: str | None) -> Recipe:
    return replace(recipe, run=replace(recipe.run, start_from=start))
