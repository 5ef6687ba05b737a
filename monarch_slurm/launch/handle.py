"""The handle on a run, from any machine that sees its directory."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from pathlib import Path

from monarch_slurm.errors import SlurmError
from monarch_slurm.run import finish, liveness
from monarch_slurm.run.state import RunState
from monarch_slurm.run.status import Status, read_status
from monarch_slurm.rundir import RunDir, events
from monarch_slurm.rundir.events import FinalState
from monarch_slurm.rundir.journal import DeposedError, Journal
from monarch_slurm.slurm import commands

_POLL_SECONDS = 0.2
_CANCEL_SECONDS = 10


class Run:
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
        """Of the latest job, or None for a local run."""
        return RunState.read(self._rundir).job_id

    def status(self) -> Status:
        return read_status(self._rundir)

    def wait(self, timeout: float | None = None) -> Status:
        """Wait, through requeues, for the run to end, or for a local run's process to be gone.

        Raises TimeoutError after `timeout` seconds; the run goes on.
        """
        return wait_for_end(self._rundir, timeout)

    def stop(self) -> None:
        """Ask the run to save and exit. This returns at once; `wait` returns when it has."""
        history = RunState.read(self._rundir)
        if history.finished:
            return
        self._rundir.request("stop", history.launch_epoch)
        history = RunState.read(self._rundir)  # it may have been requeued before it saw that
        self._end_if_idle(history, "stopped")
        if history.batch and history.job_id:
            with contextlib.suppress(SlurmError):  # a job that starts finds the request, and exits
                liveness.ask_slurm(history)
                commands.cancel(history.job_id, only_if_pending=history.job_epoch is not None)

    def cancel(self) -> None:
        """End the run now, without saving. It is never requeued; its checkpoints stay."""
        history = RunState.read(self._rundir)
        if history.finished:
            return
        self._rundir.request("cancel", history.launch_epoch)
        history = RunState.read(self._rundir)
        self._end_if_idle(history, "cancelled")
        if history.batch and history.job_id:
            with contextlib.suppress(SlurmError):
                liveness.ask_slurm(history)
                commands.cancel(history.job_id)
        try:
            self.wait(_CANCEL_SECONDS)
        except TimeoutError:
            self._record("cancelled", RunState.read(self._rundir))

    def _end_if_idle(self, history: RunState, state: FinalState) -> None:
        """With no process to hear the request, it is for us to write the ending."""
        is_queued = history.batch and history.job_epoch is None
        if is_queued or not (history.batch or liveness.owner_is_alive(self._rundir, history)):
            self._record(state, history)

    def _record(self, state: FinalState, history: RunState) -> None:
        if not history.finished:
            with contextlib.suppress(DeposedError):
                Journal.claim(self._rundir, history.record, ending := events.Finished(state=state))
                finish.announce(self._rundir, ending)


def wait_for_end(
    rundir: RunDir, timeout: float | None, each_turn: Callable[[], object] = lambda: None
) -> Status:
    began = ask_at = time.monotonic()
    while True:
        now = time.monotonic()
        status = read_status(rundir, may_ask_slurm=now >= ask_at)
        if now >= ask_at:
            ask_at = now + min(max((now - began) / 4, 1), 30)  # slurmctld serves everyone
        each_turn()
        if status.finished:
            return status
        if status.state == "silent":
            history = RunState.read(rundir)
            if not (history.finished or history.batch or liveness.owner_is_alive(rundir, history)):
                return status
        if now - began >= (math.inf if timeout is None else timeout):
            raise TimeoutError(f"The run is still {status.state} after {timeout} s.")
        time.sleep(_POLL_SECONDS)
