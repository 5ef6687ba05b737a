"""Where a run's time went. Every second from submission has one heading."""

from collections.abc import Iterable
from dataclasses import dataclass

from monarch_slurm import events
from monarch_slurm.events import Event
from monarch_slurm.rundir import Progress

_QUIET_SECONDS = 2


@dataclass(frozen=True)
class Account:
    """In seconds. Time between a run's end and its next launch is not counted."""

    queue: float
    startup: float
    training: float
    saving: float
    detection: float
    recovery: float
    redone: float


def account_for(history: Iterable[Event], progress: Progress, now: float) -> Account:
    training_seconds, prelude = progress.training_seconds, None
    spent = dict.fromkeys(["queue", "startup", "working", "detection", "recovery"], 0.0)
    heading, since, reached, redone = None, 0.0, 0.0, 0.0

    def turn_to(following: str | None, at: float) -> None:
        nonlocal heading, since
        at = max(at, since)  # the clocks of two hosts may differ
        if heading:
            spent[heading] += at - since
        heading, since = following, at

    def note_silence(at: float) -> None:
        if heading == "working" and since < progress.time < at - _QUIET_SECONDS:
            turn_to("detection", progress.time)

    last_time = 0.0
    for event in history:
        match event:
            case events.Launched():
                turn_to(None, last_time)
                turn_to("queue", event.time)
            case _ if heading is None:
                continue
            case events.Requeued():
                turn_to("queue", event.time)
            case events.JobStarted():
                turn_to("startup", event.time)
            case events.GenerationStarted(guest=None) | events.LoopStarted():
                redone += max(reached - event.training_seconds, 0)
                reached = 0
                if isinstance(event, events.LoopStarted) and prelude:
                    heading = prelude  # the script has only now finished starting
                turn_to("working", event.time)
            case events.GenerationStarted():
                prelude = heading
                turn_to("working", event.time)
            case events.Failed() | events.Drained():
                reached = max(reached, event.training_seconds)
                if isinstance(event, events.Failed):
                    turn_to("detection", event.time - event.unnoticed)
                turn_to("recovery", event.time)
            case events.Paused():
                turn_to("recovery", event.time)
            case events.TrainingResumed() if event.stalled and heading == "working":
                turn_to("recovery", event.time - event.stalled)
                turn_to("working", event.time)
            case events.Finished():
                note_silence(event.time)
                turn_to(None, event.time)
        last_time = event.time
    note_silence(now)
    turn_to(None, now)
    working = spent.pop("working")
    training = min(training_seconds, working) if training_seconds else working
    redone = min(redone, working - training)
    seconds = spent | {
        "training": training,
        "redone": redone,
        "saving": working - training - redone,
    }
    return Account(**{name: round(value, 3) for name, value in seconds.items()})
