"""The records of `run.after`: which runs a held job waits for, and when it is released.

The waiting run registers with each awaited run before its job is queued, and checks their states
afterwards. Each awaited run checks for registrations after it has written its ending. So at least
one side sees the other, however the two interleave.
"""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from monarch_slurm.errors import MonarchSlurmError
from monarch_slurm.run.liveness import ask_slurm
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, exists_uncached, read_json, write_json
from monarch_slurm.slurm.commands import release_job

NEVER_COMPLETES = {"failed": "has failed", "cancelled": "was cancelled", "deleted": "was deleted"}
"""The states from which an awaited run will not complete, each with its wording for errors."""


def register_waiter(rundir: RunDir, launch_epoch: int, others: Sequence[RunDir]) -> None:
    """Record, in this run and in each of the others, that this launch waits for them."""
    write_json(_awaited_file(rundir, launch_epoch), {"after": [*map(str, others)]})
    name = hashlib.sha256(os.fsencode(rundir.path)).hexdigest()[:16]
    for other in others:
        _waiters_folder(other).mkdir(parents=True, exist_ok=True)
        write_json(_waiters_folder(other) / f"{name}.json", {"dir": str(rundir)})


def awaited_runs(rundir: RunDir, run_state: RunState) -> list[RunDir]:
    """The runs for which this one's job is held. Some may have completed by now."""
    if run_state.state != "pending" or run_state.job_epoch is not None:
        return []
    try:
        return [*map(RunDir, read_json(_awaited_file(rundir, run_state.launch_epoch))["after"])]
    except (OSError, ValueError, KeyError):
        return []


def waiters(rundir: RunDir) -> list[RunDir]:
    """The runs that wait for this one, or once did."""
    found = []
    for path in sorted(_waiters_folder(rundir).glob("*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError, MonarchSlurmError):
            found.append(RunDir(read_json(path)["dir"]))
    return found


def release_if_due(rundir: RunDir, run_state: RunState) -> str | None:
    """Release the held job if all awaited runs completed. Return an error if one never will.

    Anyone may call this at any time. SlurmError leaves things as they were, for the next call.
    """
    others = awaited_runs(rundir, run_state)
    if not (others and run_state.job_id) or rundir.path.stat().st_uid != os.geteuid():
        return None
    states = {other: state_of(other) for other in others}
    lost = [other for other, state in states.items() if state in NEVER_COMPLETES]
    if not lost and set(states.values()) != {"completed"}:
        return None
    job = ask_slurm(run_state)
    if job is None or job.ended:
        return None  # the held job was cancelled, and `reconcile` records that ending
    if lost:
        return (
            f"It waited for {lost[0]}, which {NEVER_COMPLETES[states[lost[0]]]}. "
            "Start that run again, and then this one."
        )
    release_job(run_state.job_id)
    _awaited_file(rundir, run_state.launch_epoch).unlink(missing_ok=True)
    return None


def state_of(rundir: RunDir) -> str:
    """The state that the run's journal gives, or `deleted`."""
    return "deleted" if is_deleted(rundir) else RunState.read_cached(rundir).state


def is_deleted(rundir: RunDir) -> bool:
    """True if the directory is gone but its parent is not. A missing parent may be an outage."""
    path = rundir.path
    return not path.exists() and path.parent.is_dir() and not exists_uncached(path)


def _awaited_file(rundir: RunDir, launch_epoch: int) -> Path:
    return rundir.control / f"after-{launch_epoch}.json"


def _waiters_folder(rundir: RunDir) -> Path:
    return rundir.control / "waiters"
