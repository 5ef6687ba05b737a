"""`Run`, the handle with which a program or a command watches, stops or cancels a run."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from monarch_slurm.errors import SlurmError
from monarch_slurm.run import liveness
from monarch_slurm.run.finish import choose_final_state, finish_run
from monarch_slurm.run.reconcile import CachedSlurmQuery, poll_status, reconcile
from monarch_slurm.run.state import RunState
from monarch_slurm.run.status import Status
from monarch_slurm.rundir import Request, RunDir
from monarch_slurm.rundir.journal import DeposedError
from monarch_slurm.slurm import commands

_POLL_SECONDS = 0.2
_CANCEL_SECONDS = 10


class Run:
    """A run, as seen from any machine that can reach its directory."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        """Attach to an existing run directory."""
        self._rundir = RunDir.existing(directory)

    def __repr__(self) -> str:
        return f"Run({str(self._rundir)!r})"

    @property
    def dir(self) -> Path:
        return self._rundir.path

    @property
    def job_id(self) -> str | None:
        """The id of the latest job, or None for a local run."""
        return RunState.read(self._rundir).job_id

    def status(self) -> Status:
        """Where the run stands. If its job has vanished, this also records the run's ending."""
        return reconcile(self._rundir)

    def wait(self, timeout: float | None = None) -> Status:
        """Wait, through requeues, for the run to end, or for a local run's process to be gone.

        Raises TimeoutError after `timeout` seconds; the run goes on.
        """
        return wait_for_end(self._rundir, timeout)

    def stop(self) -> None:
        """Ask the run to save and exit. This returns at once; call `wait` to wait for the exit."""
        self._ask_to_end("stop")

    def cancel(self) -> None:
        """End the run now, without saving. It is never requeued; its checkpoints stay."""
        if not self._ask_to_end("cancel"):
            return
        try:
            self.wait(_CANCEL_SECONDS)
        except TimeoutError:
            self._finish("cancel", RunState.read(self._rundir))

    def _ask_to_end(self, request: Request) -> bool:
        """Write the request, and end the run if no process will. False if it had already ended."""
        run_state = RunState.read(self._rundir)
        if run_state.finished:
            return False
        self._rundir.request(request, run_state.launch_epoch)
        run_state = RunState.read(self._rundir)  # a requeue may have preceded the request
        if run_state.is_queued or liveness.is_abandoned(self._rundir, run_state):
            self._finish(request, run_state)
        if run_state.batch and run_state.job_id:
            may_be_saving = request == "stop" and not run_state.is_queued
            with contextlib.suppress(SlurmError):  # a job that starts finds the request, and exits
                liveness.ask_slurm(run_state)  # raises if the job belongs to another cluster
                commands.cancel(run_state.job_id, only_if_pending=may_be_saving)
        return True

    def _finish(self, request: Request, run_state: RunState) -> None:
        if not run_state.finished:
            with contextlib.suppress(DeposedError):
                finish_run(self._rundir, run_state.record, choose_final_state(request))


def wait_for_end(
    rundir: RunDir, timeout: float | None, each_turn: Callable[[], object] = lambda: None
) -> Status:
    """Wait like `Run.wait`, and call `each_turn` after every poll of the run's status."""
    # The caller is blocked until the run ends, so query Slurm more often than a status view does.
    ask_slurm = CachedSlurmQuery(first_seconds=1, growth=1.25)
    for status in poll_status(rundir, _POLL_SECONDS, timeout=timeout, ask_slurm=ask_slurm):
        each_turn()
        last = status
    return last
