"""The recovery policy: a pure function from a run's standing and an event to what happens next.

No clock, I/O or torch. Whoever holds the journal folds it through `decide` to learn the standing.
"""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from monarch_slurm import events
from monarch_slurm.events import Event, FinalState

MAX_FAILED_SAVES = 3


@dataclass(frozen=True)
class Limits:
    max_restarts: int
    max_requeues: int


@dataclass(frozen=True)
class Restart:
    """Replace all workers inside the allocation."""


@dataclass(frozen=True)
class Drain:
    """Have the workers save and halt."""


@dataclass(frozen=True)
class Requeue:
    """Give up the allocation and ask for another."""


@dataclass(frozen=True)
class Finish:
    state: FinalState
    error: str | None = None


Action: TypeAlias = Restart | Drain | Requeue | Finish


@dataclass(frozen=True)
class Standing:
    phase: Literal["training", "vacating", "stopping", "requeuing", "finished"] = "training"
    highest_step: int = 0
    highest_saved: int = 0
    saved_anew: bool = False
    """Whether `highest_saved` has risen since the last recovery."""
    restarts: int = 0
    requeues: int = 0
    failed_saves: int = 0
    last_failure: events.Failed | None = None
    interruption: str = ""


Decision: TypeAlias = tuple[Standing, Action | None]


def decide(run: Standing, event: Event, limits: Limits) -> Decision:
    match event:
        case events.Launched():
            return Standing(highest_saved=run.highest_saved), None
        case _ if run.phase == "finished":
            return run, None
        case events.Finished():
            return replace(run, phase="finished"), None
        case events.JobStarted():
            return replace(run, phase="training"), None
        case events.CancelRequested():
            return run, Finish("cancelled")
        case events.Completed():
            return run, Finish("completed")
        case events.Aborted(error=error):
            return run, Finish("failed", error)
        case events.CheckpointSkipped():
            return replace(run, highest_saved=0), None
        case events.Progressed():
            return replace(run, saved_anew=True), None
        case events.GenerationStarted(step=step) | events.LoopStarted(step=step):
            return replace(run, highest_saved=max(run.highest_saved, step)), None
        case events.CheckpointCommitted(step=step) if step > run.highest_saved:
            return replace(run, highest_saved=step, saved_anew=True, failed_saves=0), None
        case events.CheckpointFailed():
            return _after_failed_save(run, event)
        case events.StopRequested() if run.phase == "requeuing":
            return run, Finish("stopped")
        case events.StopRequested():
            return replace(run, phase="stopping"), Drain()
        case events.Interrupted(cause=cause) if run.phase == "training":
            return replace(run, phase="vacating", interruption=cause), Drain()
        case events.Failed() if run.phase == "training":
            return _after_failure(run, event, limits)
        case events.Failed() | events.Drained() if run.phase == "requeuing":
            return run, Requeue()  # whoever decided this did not live to do it
        case events.Failed() | events.Drained() if run.phase == "vacating":
            return _after_interruption(run, limits)
        case events.Drained() if run.phase == "training":
            return run, None
        case events.Failed(detail=problem) | events.Drained(problem=str(problem)):
            return run, Finish("stopped", f"The run stopped without a last save. {problem}")
        case events.Drained():
            return run, Finish("stopped")
    return run, None


def _after_failed_save(run: Standing, event: events.CheckpointFailed) -> Decision:
    run = replace(run, failed_saves=run.failed_saves + 1)
    if run.failed_saves < MAX_FAILED_SAVES:
        return run, None
    return run, Finish(
        "failed",
        f"{run.failed_saves} saves in a row failed, the last at step {event.step}: {event.reason}. "
        "Earlier checkpoints are intact. Make room or mend the file system, then resume.",
    )


def _after_failure(run: Standing, failure: events.Failed, limits: Limits) -> Decision:
    previous = run.last_failure
    if previous and (previous.cause, previous.step) == ("non_finite_loss", failure.step):
        return run, Finish("failed", f"Training diverged twice at one step.\n{failure.detail}")
    if failure.step > run.highest_step or run.saved_anew:
        run = replace(run, restarts=0, requeues=0, saved_anew=False)
    run = replace(run, highest_step=max(run.highest_step, failure.step), last_failure=failure)
    nodes_are_sound = failure.cause in ("exception", "non_finite_loss", "worker_died", "hang")
    if nodes_are_sound and run.restarts < limits.max_restarts:
        return replace(run, restarts=run.restarts + 1), Restart()
    if run.requeues < limits.max_requeues:
        return replace(run, phase="requeuing", requeues=run.requeues + 1), Requeue()
    return run, Finish(
        "failed",
        f"Gave up after {run.restarts} restart(s) and {run.requeues} requeue(s) without getting "
        f"past step {run.highest_step}.\n{failure.detail}",
    )


def _after_interruption(run: Standing, limits: Limits) -> Decision:
    if run.saved_anew:
        return replace(run, phase="requeuing", restarts=0, requeues=0, saved_anew=False), Requeue()
    if run.requeues < limits.max_requeues:
        return replace(run, phase="requeuing", requeues=run.requeues + 1), Requeue()
    return run, Finish(
        "failed",
        f"Gave up after {run.requeues} requeue(s): each job ended ({run.interruption}) before it "
        "saved any progress. Raise the time limit or recovery.max_requeues, then resume.",
    )
