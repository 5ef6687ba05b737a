"""Asks a run that is training for a checkpoint, and waits for it.

Takes a run that is not active back to an earlier checkpoint.
"""

import contextlib
import sys
import time

from monarch_slurm.checkpoint import catalog
from monarch_slurm.checkpoint.catalog import Checkpoint, Rewind, list_checkpoints
from monarch_slurm.checkpoint.manifest import Manifest
from monarch_slurm.errors import CheckpointError, InputError
from monarch_slurm.run.reconcile import require_inactive
from monarch_slurm.run.state import RunState
from monarch_slurm.run.status import read_status
from monarch_slurm.rundir import RunDir, events, journal
from monarch_slurm.rundir.journal import DeposedError, Journal

_POLL_SECONDS = 0.2
_STATUS_SECONDS = 5


def save_now(rundir: RunDir, *, keep: bool) -> Checkpoint:
    """Returns a checkpoint that is committed after the call, and has the steps done before it."""
    history = RunState.read(rundir)
    _require_saving(rundir, history)
    epoch, seen = history.launch_epoch, len(history.record.entries)
    reached, looked_at = rundir.read_progress().step, time.monotonic()
    rundir.request("save", epoch)
    try:
        while True:
            is_due = time.monotonic() - looked_at > _STATUS_SECONDS
            added = journal.read_since(rundir, history.record)
            if added and not (added.entries or is_due):
                time.sleep(_POLL_SECONDS)
                continue
            history, looked_at = RunState.read(rundir), time.monotonic()
            news, seen = history.record.entries[seen:], len(history.record.entries)
            for _, event in news:
                match event:
                    case events.CheckpointCommitted(step=step) if step >= reached:
                        if saved := _secure(rundir, step, keep=keep):
                            return saved
                        rundir.request("save", epoch)
                    case events.CheckpointFailed(step=step, reason=reason) if step >= reached:
                        raise CheckpointError(f"Step {step} could not be saved: {reason}")
                    case events.GenerationStarted(step=step) | events.LoopStarted(step=step):
                        reached = min(reached, step)
                        rundir.request("save", epoch)  # the order was lost with the workers
            state = read_status(rundir, may_ask_slurm=False).state
            if state not in ("running", "recovering") or history.launch_epoch != epoch:
                raise CheckpointError(f"Nothing was saved: the run is now {state}.")
    finally:
        rundir.withdraw("save", epoch)


def _require_saving(rundir: RunDir, history: RunState) -> None:
    status = read_status(rundir)
    if status.state not in ("running", "recovering"):
        latest = f"step {status.checkpoints[-1].step}" if status.checkpoints else "none"
        raise InputError(
            f"Nothing is training: the run is {status.state}. Its latest checkpoint: {latest}."
        )
    guest = history.last_generation and history.last_generation.guest
    if guest and not history.steps:
        yet = ", or has not reached it yet" if guest == "script" else ""
        raise InputError(
            f"The run's {guest} has no monarch_slurm.Loop{yet}, so only its own code can save. "
            "A run.script that steps with a Loop saves on demand."
        )


def _secure(rundir: RunDir, step: int, *, keep: bool) -> Checkpoint | None:
    """None if later saves have already pruned it."""
    for found in reversed(list_checkpoints(rundir)):
        if found.step == step:
            with contextlib.suppress(FileNotFoundError):
                if keep:
                    found.mark(kept=True)
                return found if found.path.exists() else None
    return None


def rewind(rundir: RunDir, step: int) -> list[Checkpoint]:
    """Returns the checkpoints that it abandons."""
    history = require_inactive(rundir, advice="End that with `monarch-slurm stop` first.")
    target = catalog.checkpoint_of(rundir, step)
    try:
        catalog.verify(target.path)
    except CheckpointError as error:
        raise InputError(f"{target.path} is damaged: {error}. Choose another step.") from None
    checkpoints = catalog.list_checkpoints(rundir)
    last_generation = max(history.generations, *(found.generation for found in checkpoints))
    decision = Rewind(rundir, step, last_generation)
    # A run that died has no ending yet, and the time since then is not its own.
    ending = [] if history.finished else [events.Finished(state="stopped", time=history.last_time)]
    decision.begin()
    try:
        Journal.claim(rundir, history.record, *ending, events.Rewound(step=step))
    except DeposedError:
        decision.forget()
        raise InputError(f"{rundir} has just been started. Stop it, then rewind.") from None
    finish_rewinds(rundir)
    return [found for found in checkpoints if found.step > step]


def finish_rewinds(rundir: RunDir) -> None:
    """Also for the next launch, if the command was killed half way."""
    for decision in Rewind.unfinished(rundir):
        from monarch_slurm.rundir.tfevents import EventWriter

        decision.set_aside()
        try:
            EventWriter(rundir.tensorboard, decision.generation, decision.step).close()
        except OSError as error:
            print(
                f"note: TensorBoard may show the steps after {decision.step} until the run "
                f"resumes, because {rundir.tensorboard} cannot be written: {error.strerror}.",
                file=sys.stderr,
            )
        for found in catalog.list_checkpoints(rundir)[-1:]:
            with contextlib.suppress(CheckpointError):
                catalog.show_progress_at(rundir, Manifest.read(found.path).position)
        decision.forget()
