"""A sender's process: `python -m monarch_slurm.trackers TRACKER DIR SCRATCH PARENT_PID`.

It sends until the run ends or its standard input is closed. It tells its parent the run's address,
or what went wrong, in lines on its standard output. After an error it exits, and the parent
decides whether to start another.
"""

import contextlib
import fcntl
import itertools
import os
import select
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from monarch_slurm.actor.host import die_with_parent
from monarch_slurm.errors import MonarchSlurmError
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.run.state import RunState
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.trackers import sender
from monarch_slurm.trackers.config import Scrubber, config_of, without_credentials
from monarch_slurm.trackers.identity import Identity
from monarch_slurm.trackers.rows import Row, RowReader, Sent, awaits_validation
from monarch_slurm.trackers.settings import check_variables

_POLL_SECONDS = 2
_ROWS_IN_A_BATCH = 500
_MESSAGE_CHARACTERS = 400


class TrackerRun(Protocol):
    """A run that is open in a tracker."""

    address: str
    sent: Sent
    """What the tracker had when the run was opened. Nothing else records that."""

    def log(self, rows: Sequence[Row]) -> None: ...

    def close(self, state: str) -> None: ...


def send(
    run: TrackerRun, rundir: RunDir, recipe: Recipe, identity: Identity, wait: Callable[[], bool]
) -> None:
    """Send the rows and then the state. `wait` pauses, and returns True if it is time to end."""
    reader = RowReader(rundir.tensorboard, identity.first_generation, run.sent)
    run_state, is_ending = RunState.read_cached(rundir), False
    while Identity.read(rundir) == identity:  # otherwise the files are now another run's
        rows = reader.read()
        while batch := list(itertools.islice(rows, _ROWS_IN_A_BATCH)):
            run.log(batch)
        # The state was read before the rows, so after an ending no row can be missing.
        if run_state.finished or is_ending:
            last = reader.held_back if run_state.finished else None
            was_cut_short = run_state.state in ("failed", "cancelled")
            if last and not (was_cut_short and awaits_validation(last, recipe)):
                run.log([last])
            run.close(run_state.state)
            return
        is_ending = wait()
        run_state.update(rundir)
    run.close("stopped")


def _wait_for_end_of_input() -> bool:
    return bool(select.select([sys.stdin], [], [], _POLL_SECONDS)[0])


@contextlib.contextmanager
def _only_sender(rundir: RunDir, tracker: str) -> Iterator[None]:
    """Exit if another process is sending this run, as both would send the same steps."""
    with (rundir.trackers / f"{tracker}.lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            sys.exit(sender.BUSY)
        except OSError:
            pass  # Lustre may be mounted without locks
        yield


def _open_run(
    tracker: str, recipe: Recipe, identity: Identity, config: dict[str, Any], scratch: str
) -> TrackerRun:
    check_variables(tracker, os.environ)
    if tracker == "mlflow":
        from monarch_slurm.trackers.mlflow_run import MlflowRun

        return MlflowRun(recipe, identity, config)
    from monarch_slurm.trackers.wandb_run import WandbRun, configured_mode

    if (mode := configured_mode()) not in ("online", "run"):
        sys.exit(0 if mode == "disabled" else sender.OFFLINE)
    return WandbRun(recipe, identity, config, scratch)


def main(tracker: str, directory: str, scratch: str, parent_pid: str) -> int:
    """Send one run to one tracker, and return the exit status."""
    die_with_parent(int(parent_pid))
    # The libraries may print a password, so only our own lines reach the parent.
    to_parent = os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    rundir = RunDir(directory)
    recipe = StoredRecipe.read(rundir).recipe
    scrubber = Scrubber(recipe, os.environ, public=directory)

    def tell(kind: str, text: str) -> None:
        print(kind, " ".join(text.split())[:_MESSAGE_CHARACTERS], file=to_parent)

    try:
        if not (identity := Identity.read(rundir)):
            raise MonarchSlurmError(f"{rundir.trackers} has lost the run's id")
        with _only_sender(rundir, tracker):
            run = _open_run(tracker, recipe, identity, config_of(recipe, scrubber), scratch)
            tell(sender.OPENED, without_credentials(run.address))
            send(run, rundir, recipe, identity, _wait_for_end_of_input)
    except Exception as error:
        kind = "" if isinstance(error, MonarchSlurmError) else f"{type(error).__name__}: "
        tell(sender.FAILED, scrubber.scrub(f"{kind}{error}"))
        return 1
    return 0


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # at a normal exit, W&B would report the run as finished
