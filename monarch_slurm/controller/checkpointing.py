"""Chooses the checkpoint to resume from."""

from collections.abc import Callable

from monarch_slurm.checkpoint.catalog import Checkpoint, list_checkpoints
from monarch_slurm.checkpoint.manifest import Damage, Manifest, Position
from monarch_slurm.errors import CheckpointError
from monarch_slurm.rundir import RunDir, events
from monarch_slurm.worker.protocol import WorkerActor


def newest_verified(
    rundir: RunDir,
    trainers: WorkerActor,
    *,
    saved_before: bool,
    tell: Callable[[events.Event], None],
    confirm: Callable[[int, Checkpoint, Damage], None],
) -> tuple[Checkpoint | None, Position]:
    """The workers share the verifying. None only for a run that has never saved.

    `confirm` is given a rank, and the file that it found damaged with its finding. It raises if
    the fault lies with that rank's node and not with the checkpoint.
    """
    skipped: dict[Checkpoint, str] = {}
    for checkpoint in reversed(list_checkpoints(rundir)):
        try:
            manifest = Manifest.read(checkpoint.path)
            findings = trainers.verify.call(checkpoint.path, manifest.files).get().values()
            for rank, damage in enumerate(findings):
                if damage:
                    confirm(rank, checkpoint, damage)
                    raise CheckpointError(str(damage))
        except CheckpointError as error:
            skipped[checkpoint] = str(error)
            tell(events.CheckpointSkipped(path=checkpoint.relative_path, reason=str(error)))
            continue
        for damaged in skipped:
            damaged.set_aside()
        return checkpoint, manifest.position
    if skipped or saved_before:
        reasons = "".join(f"\n  {found.path.name}: {reason}" for found, reason in skipped.items())
        raise CheckpointError(
            "No checkpoint verifies, and starting from zero would throw the run's work away."
            f"{reasons or ' All that it saved are gone.'}\n"
            "Restore one from a backup, or start a new run with another run.dir."
        )
    return None, Position()
