"""Queues a run on Slurm."""

import os
import shlex
import sys
from collections.abc import Sequence

from monarch_slurm import events
from monarch_slurm.errors import MonarchSlurmError
from monarch_slurm.launch.handle import Run
from monarch_slurm.launch.preflight import Launch, check_launch
from monarch_slurm.recipe.loading import load_recipe
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.script import batch_script, sbatch_options
from monarch_slurm.slurm.step import srun_options
from monarch_slurm.slurm.submission import Submission


def submit(recipe: str | os.PathLike[str] | Recipe, overrides: Sequence[str] = ()) -> Run:
    """Check the recipe, queue it and return. The calling process may exit at once.

    An existing run directory is resumed. Raises InputError, with nothing queued, on bad input.
    """
    launch, options, script = prepare(load_recipe(recipe, overrides))
    submission = Submission(launch.rundir, script, options)
    submission.check()
    cluster = commands.cluster_name()
    journal = launch.claim()
    try:
        job_id = submission.queue()
    except (MonarchSlurmError, OSError) as error:
        journal.append(events.Finished(state="failed", error=str(error)))
        raise
    journal.append(events.JobQueued(job_id=job_id, cluster=cluster))
    return Run(launch.rundir.path)


def prepare(recipe: Recipe) -> tuple[Launch, dict[str, str | bool], str]:
    """The checked launch, its sbatch options and its script. Nothing is written or queued."""
    extra = {name.lstrip("-"): str(value) for name, value in recipe.slurm.extra.items()}
    asked = extra.get("nodes", "")
    launch = check_launch(recipe, int(asked) if asked.isdecimal() else recipe.cluster.all_nodes)
    srun_options(recipe.slurm, launch.rundir, recipe.cluster.all_nodes)
    options = sbatch_options(recipe, launch.rundir)
    python = recipe.slurm.python or sys.executable
    command = shlex.join([python, "-u", "-m", "monarch_slurm.launch", str(launch.rundir)])
    return launch, options, batch_script(options, recipe.slurm.setup, command)
