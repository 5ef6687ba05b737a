"""Takes a run that is not active back to an earlier checkpoint."""

import contextlib
import sys

from monarch_slurm import events
from monarch_slurm.checkpoint import catalog
from monarch_slurm.checkpoint.catalog import Checkpoint, Rewind
from monarch_slurm.checkpoint.manifest import Manifest
from monarch_slurm.errors import CheckpointError, InputError
from monarch_slurm.journal import DeposedError, Journal
from monarch_slurm.launch.vacancy import require_inactive
from monarch_slurm.rundir import RunDir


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
        from monarch_slurm.controller.curves import EventWriter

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
