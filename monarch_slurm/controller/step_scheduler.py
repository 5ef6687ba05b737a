"""Keeps the workers busy: grants them steps a little ahead, and takes their reports as they come.

Every worker gets the same messages in the same order, so a save or a stop lands on one step.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any

from monarch_slurm.actor import Future, PortReceiver, call_reduced
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.controller.context import Knowledge
from monarch_slurm.controller.metrics_log import MetricsLog, SaveOutcome
from monarch_slurm.controller.profiling import Profiling
from monarch_slurm.controller.snapshots import SnapshotScheduler
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rundir import events
from monarch_slurm.worker import agent_side
from monarch_slurm.worker.protocol import STALL, StepsDone, Validated, WorkerActor

_GRANT_SECONDS = 0.4
_GRANTS_A_SECOND = 1000  # to all hosts together
_POLL_SECONDS = 0.02


@dataclass
class _Save:
    checkpoint: Checkpoint
    written: Future[list[list[Any]]]
    ordered_at: float = field(default_factory=time.monotonic)
    began: float | None = None
    committed: futures.Future[SaveOutcome] | None = None


class StepScheduler:
    def __init__(
        self,
        recipe: Recipe,
        trainers: WorkerActor,
        reports: PortReceiver[StepsDone | Validated | None],
        recorder: MetricsLog,
        position: Position,
        checkpoint_at: Callable[[int], Checkpoint],
        tell: Callable[[events.Event], None],
        known: Knowledge,
        profiling: Profiling,
    ) -> None:
        self.profiling = profiling
        self.pace: SnapshotScheduler | None = None
        self.ceiling: int | None = None
        """No step beyond it is granted."""
        # On a GPU, a grant is reported only once the next is under way.
        self.grants_ahead = 3 if known.device and known.device[0] == "cuda" else 2
        self.is_brief = False
        """Whether to grant single steps, so that a pause can come soon."""
        self.is_pausing = self._have_left = False
        self._pause_wanted_at = 0.0
        self.first_step_seconds = self.longest_validation = 0.0
        self._validations: deque[int] = deque()
        self._known = known
        self.position = position
        self.first_step = position.step
        self.heard_at = time.monotonic()
        self.longest_pause = 0.0
        """Between two reports, after the first."""
        self._recipe = recipe
        self._last_step = recipe.train.steps
        checkpoint = recipe.checkpoint
        self._save_periods = [n for n in (checkpoint.every_steps, checkpoint.keep_every) if n]
        self._trainers = trainers
        self._reports = reports
        self._recorder = recorder
        self._checkpoint_at = checkpoint_at
        self._tell = tell
        self._granted = self._asked_to_save = position.step
        self._grants: deque[int] = deque()
        self._grant_size = 1
        self._grant_seconds = max(_GRANT_SECONDS, trainers.sizes.get("hosts", 1) / _GRANTS_A_SECOND)
        self._saves: deque[_Save] = deque()
        self._save_problem: str | None = None

    @property
    def is_saving(self) -> bool:
        return bool(self._saves)

    @property
    def save_age(self) -> float:
        """Seconds since the workers began the oldest save that is unfinished."""
        began = next((save.began for save in self._saves.copy()), None)
        return time.monotonic() - began if began else 0

    @property
    def is_validating(self) -> bool:
        return bool(self._validations) and self._validations[0] <= self.position.step

    def catch_up_from(self, saved_step: int, *, lacks_validation: bool = False) -> None:
        """The state may be from memory, and a validation or a save may have been cut short."""
        if lacks_validation:
            self._validate_if_due()
        self._asked_to_save = saved_step
        has_missed_one = any(saved_step // n < self._granted // n for n in self._save_periods)
        if has_missed_one or self._granted == self._last_step:
            self._save()

    def pause(self) -> None:
        """End with the steps that are granted. Ask again if a long save has put that off."""
        self._pause_wanted_at = self._pause_wanted_at or time.monotonic()
        patience = 2 * self._save_seconds()
        if self._is_writing_little() or time.monotonic() - self._pause_wanted_at > patience:
            self.is_pausing = True
            self._trainers.flush.broadcast()

    def end_at(self, step: int) -> None:
        """The workers have left their loop. Only the saves up to there will be finished."""
        self._take_reports(0)
        step = min(step, self.position.step)
        self._last_step = self._granted = self._asked_to_save = step
        self._grants.clear()
        self._have_left = True
        self._saves = deque(save for save in self._saves if save.checkpoint.step <= step)

    def advance(self, *, draining: bool) -> events.Event | None:
        """Do what is due, and wait a moment for news. Returns the ending, once there is one."""
        steps = self._last_step
        is_ending = draining or self.is_pausing
        self.profiling.advance(self.position.step, 0 if is_ending else steps - self._granted)
        if not draining:
            self.grant_ahead()
        every_seconds = self._recipe.checkpoint.every_seconds
        is_overdue = (
            every_seconds is not None and time.monotonic() - self._known.saved_at > every_seconds
        )
        is_wanted = is_overdue or self._known.owes_save
        if draining or (is_wanted and not (self._saves or self.is_pausing)):
            self._save()
        is_held = self.ceiling and not (draining or self.is_pausing)
        if self._saves or self._grants or self._validations or is_held:
            self._take_reports(_POLL_SECONDS if self._saves else 5 * _POLL_SECONDS)
            self._advance_saves()
            return None
        problem = self._save_problem
        if self._granted < steps and not draining:
            return events.Paused(step=self._granted)
        if self._granted < steps:
            return events.Drained(step=self._granted, problem=problem)
        if problem:
            return events.Aborted(
                error=f"The last step could not be saved: {problem}. Earlier checkpoints are "
                "intact. Make room or mend the file system, then resume."
            )
        return events.Completed()

    def grant_ahead(self) -> None:
        while (
            not self.is_pausing
            and self._granted < (self.ceiling or self._last_step)
            and len(self._grants) < self.grants_ahead
        ):
            self._grant()

    def _grant(self) -> None:
        train, periods = self._recipe.train, self._save_periods
        boundaries = [(self._granted // n + 1) * n for n in (train.eval_every, *periods) if n]
        last = self._granted = min(
            self._granted + (1 if self.is_brief else self._grant_size),
            self.ceiling or train.steps,
            *boundaries,
        )
        self._trainers.train.broadcast(last)
        self._grants.append(last)
        self._validate_if_due()
        if last == train.steps or any(last % n == 0 for n in periods):
            self._save()
        elif self.pace and self._is_writing_little():
            self.pace.order_if_due(self._grant_seconds)

    def _validate_if_due(self) -> None:
        step, train = self._granted, self._recipe.train
        is_due = step in (0, train.steps) or (train.eval_every and step % train.eval_every == 0)
        if is_due and self._recipe.data.validation_fraction:
            self._trainers.validate.broadcast()
            self._validations.append(step)

    def _save_seconds(self) -> float:
        """The longest of the last few."""
        return max(self._known.save_seconds[-3:], default=math.inf)

    def _is_writing_little(self) -> bool:
        """A snapshot would wait for the writing of a save, and the next step for the snapshot."""
        return not self._saves or self._save_seconds() < _GRANT_SECONDS

    def _save(self) -> None:
        if self._granted > self._asked_to_save:
            self._asked_to_save, self._known.saved_at = self._granted, time.monotonic()
            if self.pace:
                self.pace.note_save()
            checkpoint = self._checkpoint_at(self._granted)
            written = call_reduced(self._trainers.save, agent_side.without_none, checkpoint.partial)
            self._saves.append(_Save(checkpoint, written))
            self._known.owes_save = False

    def _take_reports(self, timeout: float) -> None:
        while True:
            try:
                report = self._reports.recv().get(timeout)
            except TimeoutError:
                return
            if report is None:
                return
            timeout = 0
            now = time.monotonic()
            if isinstance(report, Validated):
                self._validations.popleft()
                self.longest_validation = max(self.longest_validation, now - self.heard_at)
            elif self.position.step == self.first_step:
                self.first_step_seconds = (
                    report.position.training_seconds - self.position.training_seconds
                )
                self._tell(events.TrainingResumed(stalled=report.steps[0].scalars.get(STALL, 0)))
            elif not self.profiling.is_on:
                self.longest_pause = max(self.longest_pause, now - self.heard_at)
            for step, changes in self._recipe.phases_between(
                self.position.step, report.position.step
            ):
                self._tell(events.PhaseBegan(step=step, changes=changes))
            self.position, self.heard_at = report.position, now
            self._recorder.log(report)
            if isinstance(report, StepsDone) and self._grants:
                self._grants.popleft()
                step_seconds = sum(done.seconds for done in report.steps) / len(report.steps)
                self._grant_size = max(int(self._grant_seconds / max(step_seconds, 1e-4)), 1)

    def _advance_saves(self) -> None:
        if not self._saves or self._saves[0].checkpoint.step > self.position.step:
            return
        save = self._saves[0]
        save.began = save.began or time.monotonic()
        if save.committed is None:
            try:
                replies = [reply for on_host in save.written.get(0) for reply in on_host]
            except TimeoutError:
                return
            self._take_reports(0)  # a validation that came before the save belongs to it
            save.committed = self._recorder.commit(
                save.checkpoint, replies, save.ordered_at, save.began
            )
        if save.committed.done():
            self._saves.popleft()
            outcome = save.committed.result()
            self._save_problem = (
                outcome.reason if isinstance(outcome, events.CheckpointFailed) else None
            )
            self.heard_at = time.monotonic()
            self._tell(outcome)
            is_passing = isinstance(outcome, events.CheckpointFailed) and outcome.is_passing
            if is_passing and not (self._saves or self._have_left):
                self._asked_to_save = 0
                self._save()
