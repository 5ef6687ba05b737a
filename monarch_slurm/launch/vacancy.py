"""Whether a run directory is free for a launch or a rewind."""

from monarch_slurm.errors import InputError
from monarch_slurm.report import liveness
from monarch_slurm.report.history import RunState
from monarch_slurm.report.status import read_status
from monarch_slurm.rundir import RunDir

_ADVICE = "End that with `monarch-slurm stop`, or choose another run.dir."


def require_inactive(
    rundir: RunDir, own_job_id: str | None = None, advice: str = _ADVICE
) -> RunState:
    history = RunState.read(rundir)
    taken = [path for path in (rundir.recipe, rundir.progress, rundir.inputs) if path.exists()]
    if taken and not rundir.journal.is_dir():
        raise InputError(f"run.dir: {taken[0]} would be overwritten. Choose another run.dir.")
    if rundir.slurm.is_dir() and rundir.holds_runs():
        raise InputError(
            f"run.dir: {rundir} holds a sweep. Use `sweep`, or choose another run.dir."
        )
    if history.finished or history.owner is None:
        return history
    if history.batch and history.job_id != own_job_id:
        status = read_status(rundir)
        if not status.finished:
            raise in_use_error(rundir, f"job {history.job_id}, which is {status.state}", advice)
        return RunState.read(rundir)
    if liveness.owner_is_alive(rundir, history):
        raise in_use_error(rundir, f"process {history.owner.pid} on {history.owner.host}", advice)
    return history


def in_use_error(rundir: RunDir, user: str, advice: str = _ADVICE) -> InputError:
    return InputError(f"{rundir} is in use by {user}. {advice}")
