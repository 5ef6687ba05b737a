"""Ends or requeues a job whose controller is gone."""

import contextlib

from monarch_slurm import events
from monarch_slurm.controller.authority import Authority
from monarch_slurm.controller.written import has_written_since
from monarch_slurm.errors import SlurmError
from monarch_slurm.events import Event
from monarch_slurm.journal import DeposedError
from monarch_slurm.recipe.schema import RecoverySection
from monarch_slurm.recipe.stored import StoredRecipe
from monarch_slurm.report.history import History
from monarch_slurm.report.logs import tail
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.commands import with_patience
from monarch_slurm.slurm.job import Job


def rescue(
    rundir: RunDir,
    job_epoch: int,
    recovery: RecoverySection,
    job: Job | None,
    cause: Event | None = None,
) -> None:
    """Does nothing if the job has its ending already, or if this host cannot reach slurmctld.

    A host that is cut off finds the controller silent too, and still sees the file system.
    """

    def ask_slurm() -> Event | None:
        is_open = cause is None and History.read(rundir).job_epoch == job_epoch
        return job.ending(job.info()) if job and is_open else None

    with contextlib.suppress(DeposedError, SlurmError):
        ending = with_patience(ask_slurm)
        history = History.read(rundir)
        if history.job_epoch != job_epoch:
            return
        authority = Authority(rundir, history, recovery, job)
        run = StoredRecipe.read(rundir).recipe.run
        unled = history.generation if run.has_guest and not history.steps else None
        if unled and has_written_since(unled.time, rundir, run.args):
            authority.record(events.Progressed())
        action = authority.record(ending) if ending else None
        if ending is None or isinstance(ending, events.Interrupted):
            action = authority.record(cause or _controller_lost(rundir, history))
        authority.conclude(action)


def _controller_lost(rundir: RunDir, history: History) -> events.Failed:
    if controller := history.controller:
        host = controller.host
        detail = f"The controller on {host} was lost.{tail(rundir.controller_log)}"
    else:
        host = None
        logs = tail(rundir.agent_log(0)) + tail(rundir.controller_log)
        detail = f"The controller did not start.{logs}"
    step = rundir.read_progress().step
    return events.Failed(cause="controller_lost", step=step, detail=detail, host=host)
