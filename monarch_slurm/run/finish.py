"""Finishes a run: writes its ending, fires its hook, and tells the runs that wait for it.

`finish_run` is the only code that writes a `Finished` event.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from monarch_slurm.errors import SlurmError
from monarch_slurm.run import hook, waiting
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import Request, RunDir, clock, events, exists_uncached
from monarch_slurm.rundir.events import Event, FinalState
from monarch_slurm.rundir.journal import DeposedError, Journal, Record
from monarch_slurm.rundir.logs import tail
from monarch_slurm.rundir.redaction import Redactor
from monarch_slurm.slurm import commands

logger = logging.getLogger(__name__)


def choose_final_state(request: Request | None, job: commands.JobInfo | None = None) -> FinalState:
    """The final state of a run that has no controller, from the user's request and its last job."""
    if request == "stop":
        return "stopped"
    return "cancelled" if request == "cancel" or (job and job.state == "CANCELLED") else "failed"


def ending_of_job(
    rundir: RunDir, run_state: RunState, job: commands.JobInfo | None
) -> tuple[FinalState, str | None]:
    """The final state and the error of a run whose job ended without recording an ending."""
    assert run_state.job_id
    request = rundir.end_request(run_state.launch_epoch)
    if request == "stop" and not run_state.is_queued:
        request = None  # the job ended before it could save and stop
    if (state := choose_final_state(request, job)) != "failed":
        return state, None
    how = f"ended as {job.state}" if job else "has left the queue (cancelled while it waited?)"
    error = f"Job {run_state.job_id} {how} before the run did. Mend the cause, then start it again."
    # The status shows this error, so it must be as redacted as the journal's copy.
    return state, error + Redactor.of_run(rundir).redact(tail(rundir.job_log(run_state.job_id)))


def finish_run(
    rundir: RunDir,
    journal: Journal | Record,
    state: FinalState,
    error: str | None = None,
    *,
    stay: bool = False,
    quiet: bool = False,
    time: float | None = None,
    followed_by: Sequence[Event] = (),
) -> events.Finished:
    """Write the run's ending, and `announce` it unless `quiet` is set.

    The journal's writer passes its `Journal`. Any other process passes the `Record` that it read,
    and claims the run by writing the ending, which raises DeposedError if another was quicker.
    `time` backdates the ending, and the events of `followed_by` are written together with it.
    """
    ending = events.Finished(state=state, error=error, time=clock.now() if time is None else time)
    if isinstance(journal, Record):
        Journal.claim(rundir, journal, ending, *followed_by)
    else:
        journal.append(ending, *followed_by)
    if not quiet:
        announce(rundir, ending, stay=stay)
    return ending


def announce(
    rundir: RunDir, event: events.Finished | events.Requeued, *, stay: bool = False
) -> None:
    """Fire the hook for a recorded event. After an ending, release or fail the waiting runs.

    Slurm kills what a job leaves behind, so a process of the job must `stay` until the hook is
    done. This never raises.
    """
    if stay:
        with contextlib.suppress(OSError):
            _busy_marker(rundir).touch()
    announced = [(rundir, event)]
    for run, news in announced:  # the list grows, as a failure passes down a chain of runs
        with _errors_noted(f"the hook of {run} did not start"):
            hook.fire(run, news)
        if isinstance(news, events.Requeued):
            continue
        for waiter in waiting.waiters(run):
            with _errors_noted(f"{waiter} still waits, until its status is next read"):
                settle = partial(_release_or_fail, waiter)
                if failure := commands.retry_while_unreachable(settle) if stay else settle():
                    announced.append((waiter, failure))
    if stay:
        hook.wait_for_hooks()
        with contextlib.suppress(OSError):
            _busy_marker(rundir).unlink()


def settle_wait(rundir: RunDir) -> None:
    """Release a held run's job, or fail the run, if the runs that it waits for have ended."""
    with _errors_noted(f"{rundir} still waits"):
        if failure := _release_or_fail(rundir):
            announce(rundir, failure)


def seconds_needed(rundir: RunDir) -> float:
    """How long a job may have to keep its nodes after the run's ending, for the hook to finish."""
    return hook.WAIT_SECONDS if exists_uncached(_busy_marker(rundir)) else 0


def _release_or_fail(rundir: RunDir) -> events.Finished | None:
    """Release or fail a held run if that is due. Return a failure for the caller to announce."""
    run_state = RunState.read_cached(rundir)
    error = waiting.release_if_due(rundir, run_state)
    if error is None:
        return None
    try:
        ending = finish_run(rundir, run_state.record, "failed", error, quiet=True)
    except DeposedError:
        return None
    assert run_state.job_id
    with contextlib.suppress(SlurmError):  # a job that starts finds the ending, and exits
        commands.cancel(run_state.job_id)
    return ending


def _busy_marker(rundir: RunDir) -> Path:
    return rundir.control / "aftermath"


@contextlib.contextmanager
def _errors_noted(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # no error here may change the run's outcome
        logger.warning("note: %s: %s", consequence, error)
