"""Keeps Slurm from queueing a job once more after its run has ended.

From 24.05 on, Slurm marks a job when its grace time begins, and keeps the mark through our own
`scontrol requeue`. Whenever that job later exits, Slurm takes it for preempted and requeues it.
"""

import contextlib
from collections.abc import Iterator

from monarch_slurm import events
from monarch_slurm.errors import SlurmError
from monarch_slurm.report.history import RunState
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.job import SlurmJob


@contextlib.contextmanager
def no_requeue_after_the_run(rundir: RunDir, job: SlurmJob) -> Iterator[None]:
    """A batch script may start several runs in turn, so each one allows requeues again."""
    was_forbidden = False
    with contextlib.suppress(SlurmError):  # the run can still go on in a successor
        if job.restart_count and commands.show_job(job.id).get("Requeue") == "0":
            was_forbidden = True
            commands.set_requeue(job.id, allowed=True)
    try:
        yield
    finally:
        if job.restart_count:
            history = RunState.read(rundir)
            goes_on = history.job_id == job.id and not history.finished
            if not goes_on and (was_forbidden or _was_preempted(history)):
                with contextlib.suppress(SlurmError):  # an extra job only finds nothing to do
                    commands.set_requeue(job.id, allowed=False)


def _was_preempted(history: RunState) -> bool:
    return any(
        isinstance(event, events.Interrupted) and event.cause == "preemption"
        for _, event in history.record.entries
    )
