"""Asks a run that is training for a checkpoint, and waits for it."""

import contextlib
import time

from monarch_slurm import events, journal
from monarch_slurm.checkpoint.catalog import Checkpoint, list_checkpoints
from monarch_slurm.errors import CheckpointError, InputError
from monarch_slurm.report.history import RunState
from monarch_slurm.report.status import read_status
from monarch_slurm.rundir import RunDir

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
