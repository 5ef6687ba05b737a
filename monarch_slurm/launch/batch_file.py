"""Keeps the user's sbatch file with the run, and queues it again for `resume`."""

import json
import os
import sys
from dataclasses import replace

from monarch_slurm.errors import InputError, SlurmError
from monarch_slurm.launch.origin import BatchFile, LaunchOrigin, LaunchRecord, launch_folder
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.launch.submit import awaited_by, enqueue
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.job import SlurmJob
from monarch_slurm.slurm.script import filename_pattern
from monarch_slurm.slurm.successor import (
    IS_SUCCESSOR,
    JOB_RUN_DIR,
    SCRIPT_ARGUMENTS,
    carried_options,
    save_batch_script,
)

_SLURM_KEYS = ("partition", "account", "qos", "time", "gpus_per_node")
# sbatch takes only one option of each group.
_ALTERNATIVES = (("cpus-per-task", "cpus-per-gpu"), ("mem", "mem-per-cpu", "mem-per-gpu"))


def record_batch_file(job: SlurmJob, rundir: RunDir, epoch: int) -> None:
    """In the job that has just launched the run."""
    try:
        options = carried_options(job.id, job.nodes, rundir)
        script = save_batch_script(job.id, rundir, f"{job.id}_script.sh")
        kept = BatchFile(script.name, options, json.loads(os.environ[SCRIPT_ARGUMENTS]))
        if record := LaunchRecord.latest(rundir):
            replace(record, batch_file=kept).write(launch_folder(rundir, epoch))
    except (SlurmError, OSError) as error:
        print(f"note: `resume` will not have this job's script: {error}", file=sys.stderr)


def with_changes(kept: BatchFile, before: Recipe, recipe: Recipe, rundir: RunDir) -> BatchFile:
    """The keys that `resume` has changed win over the options that the job had."""
    options: dict[str, object] = {}
    for word in kept.options:
        name, equals, text = word.removeprefix("--").partition("=")
        options[name] = text if equals else True
    for key in _SLURM_KEYS:
        if (value := getattr(recipe.slurm, key)) != getattr(before.slurm, key):
            options[key.replace("_", "-")] = value
            if key == "gpus_per_node":
                options |= dict.fromkeys(("gres", "gpus", "gpus-per-task"))
    if recipe.cluster.all_nodes != before.cluster.all_nodes:
        options["nodes"] = recipe.cluster.all_nodes
        if options.get("gpus"):  # it counts those of the whole job
            kind, colon, count = str(options["gpus"]).rpartition(":")
            scaled = int(count) * recipe.cluster.all_nodes // before.cluster.all_nodes
            options["gpus"] = f"{kind}{colon}{scaled}"
    had = before.slurm.extra_options.items()
    changed = dict(item for item in recipe.slurm.extra_options.items() if item not in had)
    for alternatives in _ALTERNATIVES:
        if any(map(changed.get, alternatives)):
            options |= dict.fromkeys(alternatives)
    options |= changed
    options |= {"output": filename_pattern(rundir.logs, "job-%j.log"), "open-mode": "append"}
    words = [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in options.items()
        if value is not None and value is not False
    ]
    return replace(kept, options=words)


def queue_again(kept: BatchFile, recipe: Recipe, rundir: RunDir, origin: LaunchOrigin) -> None:
    """The script's `run` line finds the run waiting for its job, and trains what is stored."""
    if not (script := rundir.slurm / kept.script).is_file():
        raise InputError(f"{script} is gone. Restore it, or start the run with sbatch.")
    others = awaited_by(recipe)
    launch = check_launch(recipe, kept.nodes or recipe.cluster.all_nodes, origin=origin)
    options = [*kept.options, *(["--hold"] if others else [])]
    variables = dict.fromkeys((IS_SUCCESSOR, JOB_RUN_DIR), str(rundir))

    def queue() -> list[str]:
        try:
            return [commands.sbatch(options, [str(script), *kept.arguments], variables)]
        except SlurmError as error:
            raise InputError(
                f"Slurm refused the job:\n{error}\n"
                "Resume with other options, such as slurm.partition=NAME or slurm.time=2:00:00."
            ) from None

    enqueue([launch], others, queue)
