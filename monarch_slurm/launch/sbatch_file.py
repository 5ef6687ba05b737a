"""Runs that are started by a line in the user's own sbatch file.

The file is kept with the run, so that `resume` can queue it again. A job that is requeued runs the
line again, and finds its run through a hint file, even if the recipe file has changed or is gone.
"""

import contextlib
import hashlib
import json
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from monarch_slurm.errors import InputError, SlurmError
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.launch.record import BatchFile, LaunchOrigin, LaunchRecord, launch_folder
from monarch_slurm.launch.submit import awaited_by, enqueue
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, read_json, write_json
from monarch_slurm.rundir.user_folders import user_folder
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.job import (
    IS_SUCCESSOR,
    JOB_RUN_DIR,
    SCRIPT_ARGUMENTS,
    SlurmJob,
    carried_options,
    save_batch_script,
)
from monarch_slurm.slurm.sbatch import filename_pattern

_SLURM_KEYS = ("partition", "account", "qos", "time", "gpus_per_node")
# sbatch takes only one option of each group.
_ALTERNATIVES = (("cpus-per-task", "cpus-per-gpu"), ("mem", "mem-per-cpu", "mem-per-gpu"))
_RECORD_SECONDS = 90


def record_batch_file(job: SlurmJob, rundir: RunDir, epoch: int) -> None:
    """Keep the script and the options of the job that has just launched the run."""
    try:
        options = carried_options(job.id, job.nodes, rundir)
        script = save_batch_script(job.id, rundir, f"{job.id}_script.sh")
        kept = BatchFile(script.name, options, json.loads(os.environ[SCRIPT_ARGUMENTS]))
        if record := LaunchRecord.latest(rundir):
            replace(record, batch_file=kept).write(launch_folder(rundir, epoch))
    except (SlurmError, OSError) as error:
        print(f"note: `resume` will not have this job's script: {error}", file=sys.stderr)


def with_changes(kept: BatchFile, before: Recipe, recipe: Recipe, rundir: RunDir) -> BatchFile:
    """Update the job's saved sbatch options for the recipe keys that `resume` has changed."""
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
        if options.get("gpus"):  # --gpus is the total for the job, so it scales with the nodes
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
    """Queue the kept script. Its `run` line will find this run, and train the stored recipe."""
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


def is_requeued_job(job: SlurmJob, run_state: RunState) -> bool:
    """True if this job is to continue the run, because it is a successor or was requeued."""
    is_successor = run_state.expects_first_start(job.id)
    return is_successor or run_state.was_restarted_by_slurm(job.id, job.restart_count)


def may_only_continue(job: SlurmJob, rundir: RunDir) -> bool:
    """True if this job was queued to continue a run, and so may not launch a new one first."""
    if not (named := os.environ.get(IS_SUCCESSOR)):
        return False
    if named == str(rundir):
        return True
    served = RunState.read(RunDir(named))
    return not (served.state == "completed" or job.id in served.batch_jobs)


def run_to_continue(job: SlurmJob, arguments: Sequence[str]) -> RunDir | None:
    """The run that this line of the script started earlier, if its journal expects this job."""
    if named := os.environ.get(JOB_RUN_DIR):
        run_state = wait_until_queued(rundir := RunDir(named))
        if run_state.continues_in(job.id) and is_requeued_job(job, run_state):
            return rundir
    with contextlib.suppress(OSError, ValueError, KeyError):
        rundir = RunDir(read_json(_hint(job, arguments))["dir"])
        return rundir if is_requeued_job(job, RunState.read(rundir)) else None
    return None


def leave_hint(job: SlurmJob, arguments: Sequence[str], rundir: RunDir) -> None:
    """Record the run directory in the user's home, as a requeue keeps the job's id but no env."""
    os.environ[JOB_RUN_DIR] = str(rundir)
    with contextlib.suppress(OSError):  # some nodes have no home to write to
        (path := _hint(job, arguments)).parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"dir": str(rundir)})


def remove_hint(job: SlurmJob, arguments: Sequence[str]) -> None:
    """Remove what `leave_hint` wrote, once the job is done with the run."""
    with contextlib.suppress(OSError):
        _hint(job, arguments).unlink()


def _hint(job: SlurmJob, arguments: Sequence[str]) -> Path:
    """The hint file's path. It depends on the arguments, as one script may start several runs."""
    digest = hashlib.sha256(ascii([job.cluster, *arguments]).encode()).hexdigest()[:16]
    return user_folder("STATE") / "jobs" / f"{job.id}-{digest}.json"


def wait_until_queued(rundir: RunDir) -> RunState:
    """Read the run's state. A job can start before its submitter has recorded it, so this waits."""
    deadline = time.monotonic() + _RECORD_SECONDS
    while True:
        run_state = RunState.read(rundir)
        if not run_state.is_being_queued or time.monotonic() > deadline:
            return run_state
        time.sleep(0.2)
