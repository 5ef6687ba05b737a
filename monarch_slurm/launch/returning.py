"""How a job from an sbatch file finds its run again, whatever has become of the recipe file."""

import contextlib
import hashlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

from monarch_slurm.report.history import RunState
from monarch_slurm.rundir import RunDir, read_json, write_json
from monarch_slurm.slurm.job import SlurmJob
from monarch_slurm.slurm.successor import IS_SUCCESSOR, JOB_RUN_DIR

_RECORD_SECONDS = 90


def is_requeued_job(job: SlurmJob, history: RunState) -> bool:
    is_successor = history.job_id == job.id and history.awaits_first_start
    return is_successor or job.restart_count > history.restart_counts.get(job.id, job.restart_count)


def may_only_continue(job: SlurmJob, rundir: RunDir) -> bool:
    """Of a successor. Once it has served its run, its script may go on to start others."""
    if not (named := os.environ.get(IS_SUCCESSOR)):
        return False
    if named == str(rundir):
        return True
    served = RunState.read(RunDir(named))
    return not (served.state == "completed" or job.id in served.batch_jobs)


def run_to_continue(job: SlurmJob, arguments: Sequence[str]) -> RunDir | None:
    """A hint counts only if the journal that it leads to expects this job."""
    if named := os.environ.get(JOB_RUN_DIR):
        history = wait_until_queued(rundir := RunDir(named))
        if history.job_id == job.id and is_requeued_job(job, history) and not history.finished:
            return rundir
    with contextlib.suppress(OSError, ValueError, KeyError, RuntimeError):
        rundir = RunDir(read_json(_hint(job, arguments))["dir"])
        return rundir if is_requeued_job(job, RunState.read(rundir)) else None
    return None


def leave_hint(job: SlurmJob, arguments: Sequence[str], rundir: RunDir) -> None:
    """A requeued job keeps its id, but none of the variables that it has set."""
    os.environ[JOB_RUN_DIR] = str(rundir)
    with contextlib.suppress(OSError, RuntimeError):  # some nodes have no home to write to
        (path := _hint(job, arguments)).parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"dir": str(rundir)})


def remove_hint(job: SlurmJob, arguments: Sequence[str]) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        _hint(job, arguments).unlink()


def _hint(job: SlurmJob, arguments: Sequence[str]) -> Path:
    """By the arguments too, as one script may start several runs in turn."""
    digest = hashlib.sha256(ascii([job.cluster, *arguments]).encode()).hexdigest()[:16]
    state = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser()
    return state / "monarch-slurm/jobs" / f"{job.id}-{digest}.json"


def wait_until_queued(rundir: RunDir) -> RunState:
    """A job can start before its submitter has written down its id."""
    deadline = time.monotonic() + _RECORD_SECONDS
    while True:
        history = RunState.read(rundir)
        is_being_queued = history.launch and history.job_id is None and history.job_epoch is None
        if history.finished or not is_being_queued or time.monotonic() > deadline:
            return history
        time.sleep(0.2)
