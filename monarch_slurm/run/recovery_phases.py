"""Splits the time of one recovery into its phases, from the events that the journal has of it."""

from dataclasses import astuple, dataclass

from monarch_slurm.rundir import events


@dataclass(frozen=True)
class RecoveryPhases:
    """The seconds that a recovery spent in each phase, in order. None stands for not known."""

    noticing: float | None = None
    queued: float | None = None
    starting: float | None = None
    """Until the workers are ready to restore. It includes `connecting` where that is not known."""
    connecting: float | None = None
    restoring: float | None = None
    first_step: float | None = None


def phases_so_far(trouble: events.Failed | events.Drained, *, is_requeue: bool) -> RecoveryPhases:
    """What is known as a recovery begins."""
    return _rounded(RecoveryPhases(unnoticed_seconds(trouble), None if is_requeue else 0.0))


def unnoticed_seconds(trouble: events.Failed | events.Drained) -> float:
    """The time from the fault to this event. A drain is planned, so it has nothing to notice."""
    return trouble.unnoticed if isinstance(trouble, events.Failed) else 0.0


def split_recovery(
    trouble: events.Failed | events.Drained,
    queued: float,
    start: events.GenerationStarted | events.LoopStarted | None,
    end: events.Event,
) -> RecoveryPhases:
    """Split a recovery that is over. Its `end` is a first step, unless none was taken."""
    starting = first_step = None
    connecting = start.connect_seconds if isinstance(start, events.GenerationStarted) else None
    restoring = start.restore_seconds if start else None
    if start and restoring is not None:
        starting = start.time - trouble.time - queued - (connecting or 0) - restoring
    # Up to release 0.2.0, a loop's start was recorded before it had loaded its state.
    has_state = isinstance(start, events.GenerationStarted) or restoring is not None
    if start and has_state and isinstance(end, events.TrainingResumed):
        first_step = end.time - start.time
    noticing = unnoticed_seconds(trouble)
    return _rounded(RecoveryPhases(noticing, queued, starting, connecting, restoring, first_step))


def _rounded(phases: RecoveryPhases) -> RecoveryPhases:
    """Round to milliseconds. A phase can be slightly negative if two hosts' clocks differ."""
    return RecoveryPhases(*(None if s is None else round(max(s, 0.0), 3) for s in astuple(phases)))
