"""Queues a sweep as one job array, of which each member is a run like any other."""

import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from monarch_slurm.controller.curves import write_hyperparameters
from monarch_slurm.errors import InputError
from monarch_slurm.launch.grid import SweepMember, sweep_members
from monarch_slurm.launch.handle import Run
from monarch_slurm.launch.origin import origin_of
from monarch_slurm.launch.preflight import Launch, rundir_of
from monarch_slurm.launch.submit import awaited_by, check_for_slurm, enqueue, launcher_command
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.report.listing import summarize_runs
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.script import batch_script, filename_pattern, sbatch_options
from monarch_slurm.slurm.submission import Submission
from monarch_slurm.slurm.successor import SCRIPT_ARGUMENTS

_AT_WORK = ("pending", "running", "recovering", "requeued")


def sweep(
    recipe: str | os.PathLike[str] | Recipe,
    grid: Mapping[str, Iterable[object]],
    overrides: Sequence[str] = (),
    *,
    max_running: int | None = None,
) -> list[Run]:
    """Queue a run for each combination of the values in `grid`, and return them all.

    Members that have completed, or are still at work, are left alone; the others are resumed.
    Raises InputError, with nothing queued, if any member's input is bad.
    """
    planned = plan_sweep(recipe, grid, overrides, max_running)
    planned.queue()
    return [Run(rundir_of(member.recipe).path) for member in planned.members]


@dataclass(frozen=True)
class Sweep:
    """One whose members have all passed the checks."""

    recipe: Recipe
    members: list[SweepMember]
    left_alone: dict[str, str]
    """By directory, the state of those that are not to be queued."""
    due: list[tuple[SweepMember, Launch]]
    others: list[RunDir]
    max_running: int | None

    @property
    def flags(self) -> list[str]:
        """For sbatch's command line. A successor copies the script, and must be a single job."""
        cap = f"%{self.max_running}" if self.max_running else ""
        return [f"--array=0-{len(self.due) - 1}{cap}", *(["--hold"] if self.others else [])]

    @property
    def options(self) -> dict[str, str | bool]:
        folder = rundir_of(self.recipe)
        options = sbatch_options(self.recipe, folder)
        if "output" not in self.recipe.slurm.extra_options:
            options["output"] = filename_pattern(folder.slurm, "job-%A_%a.log")
        return options

    @property
    def script(self) -> str:
        command = f'{shlex.join(launcher_command(self.recipe))} "$monarch_slurm_dir"'
        script = batch_script(self.options, self.recipe.slurm.setup, command)
        directives, _, body = script.partition("\n\n")
        choosing = [
            "monarch_slurm_dirs=(",
            *(f"  {shlex.quote(str(launch.rundir))}" for _, launch in self.due),
            ")",
            "# A member's successor is not in the array, and gets the index as an argument.",
            "monarch_slurm_index=${1:-$SLURM_ARRAY_TASK_ID}",
            "monarch_slurm_dir=${monarch_slurm_dirs[$monarch_slurm_index]}",
            f'export {SCRIPT_ARGUMENTS}="[\\"$monarch_slurm_index\\"]"',
            '[ $# != 0 ] || exec >>"$monarch_slurm_dir/logs/'
            'job-${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID.log" 2>&1',
            "set --",  # or a set-up line's `source` would pass the index on
        ]
        return "\n".join([directives, "", *choosing, "", body])

    def queue(self) -> None:
        if not self.due:
            return
        submission = Submission(rundir_of(self.recipe), self.script, self.options, self.flags)
        submission.check()

        def queue_claimed() -> list[str]:
            for member, launch in self.due:
                try:
                    write_hyperparameters(launch.rundir.tensorboard, member.values)
                except OSError as error:
                    print(
                        f"note: TensorBoard will not show the values of {launch.rundir}, because "
                        f"its folder cannot be written: {error.strerror}.",
                        file=sys.stderr,
                    )
            array = submission.queue()
            return [f"{array}_{index}" for index in range(len(self.due))]

        enqueue([launch for _, launch in self.due], self.others, queue_claimed)


def plan_sweep(
    source: str | os.PathLike[str] | Recipe,
    grid: Mapping[str, Iterable[object]],
    overrides: Sequence[str],
    max_running: int | None,
) -> Sweep:
    """Nothing is written or queued."""
    if max_running is not None and (not isinstance(max_running, int) or max_running < 1):
        raise InputError(f"At least 1 member must run at a time, not {max_running!r}.")
    recipe, members = sweep_members(source, grid, overrides)
    if rundir_of(recipe).journal.is_dir():
        raise InputError(
            f"run.dir: {recipe.run.dir} holds a single run. Give the sweep a run.dir of its own."
        )
    left_alone = _left_alone(members)
    due = []
    others: dict[str, RunDir] = {}  # an array is held as one, so for what any member awaits
    for member in members:
        if member.recipe.run.dir not in left_alone:
            try:
                others |= {str(other): other for other in awaited_by(member.recipe)}
                origin = origin_of(source, member.overrides)
                due.append((member, check_for_slurm(member.recipe, origin)))
            except InputError as error:
                raise InputError(f"{rundir_of(member.recipe).path.name}: {error}") from None
    return Sweep(recipe, members, left_alone, due, [*others.values()], max_running)


def _left_alone(members: list[SweepMember]) -> dict[str, str]:
    recipes = {member.recipe.run.dir: member.recipe for member in members}
    existing = [rundir for rundir in map(rundir_of, recipes.values()) if rundir.journal.is_dir()]
    states = {}
    for entry in summarize_runs(existing):
        recipe = recipes[entry.dir]
        is_extended = not recipe.run.runs_user_code and recipe.train.steps > entry.steps
        is_at_work = entry.state in _AT_WORK or (entry.state == "silent" and entry.job_id)
        if is_at_work or (entry.state == "completed" and not is_extended):
            states[entry.dir] = entry.state
    return states
