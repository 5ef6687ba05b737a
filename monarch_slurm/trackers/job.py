"""Keeps a job's senders running beside its training, and tells the user once if one fails."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from functools import partial

from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.trackers import settings
from monarch_slurm.trackers.sender import BUSY, OFFLINE, Sender

END_SECONDS, REQUEUE_SECONDS = 30, 5
"""The longest wait for the trackers after the run's ending, and after a requeue."""
RETRY_SECONDS = 60
_POLL_SECONDS = 0.05


class JobTrackers:
    """The launcher's handle on the recipe's trackers. It raises nothing, and only `end` waits."""

    def __init__(self, rundir: RunDir, recipe: Recipe) -> None:
        self._rundir, self._recipe = rundir, recipe
        self._trackers: list[_Tracker] = []
        self.awaits_start = bool(settings.chosen_trackers(recipe))

    def start(self, inherited: Mapping[str, str]) -> None:
        """Begin to send, with the job's environment."""
        rundir, recipe = self._rundir, self._recipe
        environment = settings.tracker_environment(recipe, inherited)
        chosen = settings.chosen_trackers(recipe)
        self._trackers = [_Tracker(name, rundir, recipe, environment) for name in chosen]
        self.awaits_start = False

    def poll(self) -> None:
        for tracker in self._trackers:
            tracker.poll()

    def end(self, seconds: float, is_interrupted: Callable[[], bool]) -> None:
        """Wait at most `seconds` for the rest to be sent. A tracker that failed gets a last try."""
        if self.awaits_start:
            advice = settings.sync_advice(self._recipe)
            _tell(self._rundir, f"The job ended before it could log to its trackers. {advice}")
        trackers, deadline = self._trackers, time.monotonic() + seconds
        for tracker in trackers:
            tracker.ask_to_end()
        while time.monotonic() < deadline and not is_interrupted():
            self.poll()
            if all(tracker.is_done for tracker in trackers):
                break
            time.sleep(_POLL_SECONDS)
        self.close()

    def close(self) -> None:
        """Kill the senders that are left."""
        for tracker in self._trackers:
            tracker.close()


class _Tracker:
    """Runs one sender after another, until one has sent everything or the job ends."""

    def __init__(
        self, name: str, rundir: RunDir, recipe: Recipe, environment: Mapping[str, str]
    ) -> None:
        self._name, self._rundir, self._recipe = name, rundir, recipe
        self._environment, self._tell = environment, partial(_tell, rundir)
        self._sender: Sender | None = None
        self._start_at = -math.inf
        self._is_ending = self._has_told_address = self._has_told_error = False
        if settings.is_offline(name, environment):
            self._tell(settings.offline_note(recipe))
        if settings.is_offline(name, environment) or settings.is_disabled(name, environment):
            self._start_at = math.inf

    @property
    def is_done(self) -> bool:
        return self._sender is None and self._start_at == math.inf

    def poll(self) -> None:
        if self._sender is None and time.monotonic() >= self._start_at:
            self._start()
        if not (sender := self._sender):
            return
        status = sender.poll()
        if sender.address and not self._has_told_address:
            self._has_told_address = True
            self._tell(f"Logging to {settings.TITLES[self._name]}: {sender.address}")
        if status is None:
            return
        sender.close()
        self._sender = None
        if status == OFFLINE:
            self._tell(settings.offline_note(self._recipe))
        elif status:
            self._retry(None if status == BUSY else sender.error)
        elif self._has_told_error:
            self._tell(f"{settings.TITLES[self._name]} has caught up.")

    def ask_to_end(self) -> None:
        self.poll()
        self._is_ending = True
        if self._sender:
            self._sender.ask_to_end()
        elif not self.is_done:
            self._start_at = -math.inf

    def close(self) -> None:
        if self._sender:
            self._sender.close()
            self._tell_error("it had not taken the last steps when the job ended")
        self._sender, self._start_at = None, math.inf

    def _start(self) -> None:
        self._start_at = math.inf
        try:
            self._sender = Sender(self._name, self._rundir, self._environment)
        except OSError as error:
            self._retry(str(error))
        else:
            if self._is_ending:
                self._sender.ask_to_end()

    def _retry(self, error: str | None) -> None:
        if error:
            self._tell_error(error)
        if not self._is_ending:
            self._start_at = time.monotonic() + RETRY_SECONDS

    def _tell_error(self, error: str) -> None:
        if not self._has_told_error:
            self._has_told_error = True
            self._tell(
                f"Cannot log to {settings.TITLES[self._name]}, which does not affect training: "
                f"{error}. {settings.sync_advice(self._recipe)}"
            )


def _tell(rundir: RunDir, message: str) -> None:
    """Write to the log that `run`, `submit --wait` and `logs` show."""
    with contextlib.suppress(OSError), rundir.trackers_log.open("a") as log:
        log.write(f"{message}\n")
