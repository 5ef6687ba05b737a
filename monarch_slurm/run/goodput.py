"""Where a run's time went. Every second from its submission on is booked under one heading."""

from dataclasses import dataclass, field, replace

from monarch_slurm.rundir import Progress, events
from monarch_slurm.rundir.events import Event

_QUIET_SECONDS = 2
_HEADINGS = ("queue", "startup", "working", "user_code", "detection", "recovery")
_WORK = ("working", "user_code")


@dataclass(frozen=True)
class TimeBreakdown:
    """A run's time in seconds. The time between a run's end and its next launch is not counted."""

    queue: float
    startup: float
    training: float
    saving: float
    detection: float
    recovery: float
    redone: float
    user_code: float
    """Time in a program, or outside a script's `Loop`. We cannot tell what it was spent on."""


@dataclass
class TimeLedger:
    """The part of `RunState` that books time. `breakdown` splits `working` up at the end."""

    spent: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_HEADINGS, 0.0))
    heading: str | None = None
    """The heading under which the time from `since` on is booked. None between launches."""
    since: float = 0.0
    _heading_before_script: str | None = None
    _reached: float = 0.0
    """The training seconds that the workers had reached when they last failed or drained."""
    _redone: float = 0.0
    _last_time: float = 0.0
    _saved_step: int = 0
    _loop_steps: int | None = None
    """The length of a script's `Loop`. After its last save, the script does work of its own."""
    _is_rewound: bool = False
    _final_work: tuple[str, float, float] | None = None
    """The heading, start and end of the work that was under way when the run ended, if any."""

    def apply(self, event: Event) -> None:
        """Book the time up to this event, if it changes what the run is doing."""
        match event:
            case events.Launched():
                self._switch_to(None, self._last_time)
                self._switch_to("queue", event.time)
            case events.Rewound():
                self._is_rewound = True
                return
            case events.Crashed():  # it is recorded some time after it happened
                return
            case _ if self.heading is None:
                return
            case events.CheckpointCommitted():
                self._saved_step = event.step
                if event.step == self._loop_steps and self.heading == "working":
                    self._switch_to("user_code", event.time)
            case events.Requeued():
                self._switch_to("queue", event.time)
            case events.JobStarted():
                self._switch_to("startup", event.time)
            case events.GenerationStarted(guest=None) | events.LoopStarted():
                self._count_redone(event)
                if isinstance(event, events.LoopStarted) and self._heading_before_script:
                    self.heading = self._heading_before_script  # the script was starting until now
                self._loop_steps = event.steps if isinstance(event, events.LoopStarted) else None
                is_over = event.step == self._loop_steps
                self._switch_to("user_code" if is_over else "working", event.time)
            case events.GenerationStarted():
                self._heading_before_script = self.heading
                self._switch_to("user_code", event.time)
            case events.Failed() | events.Drained():
                self._reached = max(self._reached, event.training_seconds)
                if isinstance(event, events.Failed):
                    self._switch_to("detection", event.time - event.unnoticed)
                self._switch_to("recovery", event.time)
            case events.Paused():
                self._switch_to("recovery", event.time)
            case events.TrainingResumed() if event.stalled and self.heading == "working":
                self._switch_to("recovery", event.time - event.stalled)
                self._switch_to("working", event.time)
            case events.Finished():
                self._final_work = self._work_until(event.time)
                self._switch_to(None, event.time)
        self._last_time = event.time

    def totals(self, progress: Progress, now: float) -> dict[str, float]:
        """Book all time up to `now`. Time after the last report of progress counts as detection."""
        closed = replace(self, spent=dict(self.spent))
        closed._switch_to(None, now)
        for heading, start, end in filter(None, (self._final_work, self._work_until(now))):
            if start < progress.time < end - _QUIET_SECONDS:
                closed.spent[heading] -= end - progress.time
                closed.spent["detection"] += end - progress.time
        return closed.spent

    def breakdown(self, progress: Progress, now: float) -> TimeBreakdown:
        """The totals, with `working` split into training, redone steps and saving."""
        spent = self.totals(progress, now)
        working = spent.pop("working")
        training = min(progress.training_seconds or working, working)
        redone = min(self._redone, working - training)
        spent |= {"training": training, "redone": redone, "saving": working - training - redone}
        return TimeBreakdown(**{name: round(value, 3) for name, value in spent.items()})

    def _work_until(self, end: float) -> tuple[str, float, float] | None:
        return (self.heading, self.since, end) if self.heading in _WORK else None

    def _switch_to(self, heading: str | None, at: float) -> None:
        at = max(at, self.since)  # the clocks of two hosts may differ
        if self.heading:
            self.spent[self.heading] += at - self.since
        self.heading, self.since = heading, at

    def _count_redone(self, start: events.GenerationStarted | events.LoopStarted) -> None:
        if self._is_rewound and start.step and not self._reached:
            # A completed run records no training time, so estimate it from the time per step.
            self._reached = start.training_seconds * self._saved_step / start.step
        self._redone += max(self._reached - start.training_seconds, 0)
        self._reached, self._is_rewound = 0, False
