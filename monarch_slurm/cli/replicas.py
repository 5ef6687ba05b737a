"""The commands that take a replica out of a running job, and bring it back."""

from argparse import Namespace
from typing import TYPE_CHECKING

from monarch_slurm.cli.parsing import Commands
from monarch_slurm.errors import InputError

if TYPE_CHECKING:
    from monarch_slurm.rundir import RunDir


def register(commands: Commands) -> None:
    moves = commands.group("replica", "Take a replica out of a run, or bring it back.")
    for name, command in (("leave", leave), ("join", join)):
        moves.on_run(name, command).add_argument(
            "number", type=int, metavar="N", help="as in `status --json`"
        )


def leave(arguments: Namespace) -> None:
    """End a replica's workers. The others take over its share of each batch."""
    rundir, epoch, known, least = _look_up(arguments)
    if len(known - rundir.replicas_away(epoch) - {arguments.number}) < least:
        raise InputError(f"That would leave fewer than recovery.min_replicas ({least}) replicas.")
    rundir.leave_request(arguments.number, epoch).touch()
    print(f"Replica {arguments.number} leaves within a few steps, or after the save under way.")


def join(arguments: Namespace) -> None:
    """Start a replica that has left. It copies its state from the others."""
    rundir, epoch, _, _ = _look_up(arguments)
    if arguments.number not in rundir.replicas_away(epoch):
        raise InputError(f"Replica {arguments.number} was not asked to leave.")
    rundir.leave_request(arguments.number, epoch).unlink(missing_ok=True)
    print(f"Replica {arguments.number} starts as soon as it has nodes.")


def _look_up(arguments: Namespace) -> tuple["RunDir", int, set[int], int]:
    """The run, its launch's epoch, its replicas, and the fewest that it needs."""
    from monarch_slurm import events
    from monarch_slurm.report.history import History
    from monarch_slurm.rundir import RunDir
    from monarch_slurm.stored import StoredRecipe

    history = History.read(rundir := RunDir.existing(arguments.dir))
    if (least := StoredRecipe.read(rundir).recipe.least_replicas) is None:
        raise InputError("Replicas can leave and join only with recovery.scope=replica.")
    known = {
        number
        for epoch, event in history.record.entries
        if epoch > history.launch_epoch and isinstance(event, events.GenerationStarted)
        for number in event.replicas
    }
    if history.finished or not known:
        raise InputError(f"The run has no replicas now: it is {history.state}.")
    if arguments.number not in known:
        raise InputError(f"There is no replica {arguments.number}. They are 0 to {max(known)}.")
    return rundir, history.launch_epoch, known, least
