"""A queued run that waits for others (`run.after`): its held job, and who lets that go.

The waiter leaves its address with each of the others before its job is queued, and looks at them
after that. Each of them looks for addresses after it has written its ending. So one of the two
sees the other, however they interleave.
"""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from monarch_slurm.errors import MonarchSlurmError, SlurmError
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, events, exists_uncached, read_json, write_json
from monarch_slurm.rundir.journal import DeposedError, Journal
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.commands import QueueSnapshot, release_job


def register_waiter(rundir: RunDir, launch_epoch: int, others: Sequence[RunDir]) -> None:
    write_json(_record(rundir, launch_epoch), {"after": [*map(str, others)]})
    name = hashlib.sha256(os.fsencode(rundir.path)).hexdigest()[:16]
    for other in others:
        _addresses(other).mkdir(parents=True, exist_ok=True)
        write_json(_addresses(other) / f"{name}.json", {"dir": str(rundir)})


def awaited_runs(rundir: RunDir, history: RunState) -> list[RunDir]:
    """The runs for which this one's job is held. Some may have completed by now."""
    if history.state != "pending" or history.job_epoch is not None:
        return []
    try:
        return [*map(RunDir, read_json(_record(rundir, history.launch_epoch))["after"])]
    except (OSError, ValueError, KeyError):
        return []


def waiters(rundir: RunDir) -> list[RunDir]:
    """Those that wait for this run, or once did."""
    found = []
    for path in sorted(_addresses(rundir).glob("*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError, MonarchSlurmError):
            found.append(RunDir(read_json(path)["dir"]))
    return found


def settle(rundir: RunDir) -> events.Finished | None:
    """Release the job if the others have completed. If one never will, write and return an ending.

    Anyone may call this at any time. SlurmError leaves things as they were, for the next call.
    """
    history = RunState.read(rundir)
    others = awaited_runs(rundir, history)
    if not (others and history.job_id) or rundir.path.stat().st_uid != os.geteuid():
        return None
    states = {other: state_of(other) for other in others}
    lost = [other for other, state in states.items() if state in ("failed", "cancelled", "deleted")]
    if not lost and set(states.values()) != {"completed"}:
        return None
    info = QueueSnapshot([history.job_id]).info(history.job_id, history.cluster)
    if info is None or info.ended:
        return None  # someone has cancelled it, which is an ending of its own
    if not lost:
        release_job(history.job_id)
        _record(rundir, history.launch_epoch).unlink(missing_ok=True)
        return None
    ending = events.Finished(
        state="failed",
        error=f"It waited for {lost[0]}, which {what_became_of(states[lost[0]])}. "
        "Start that run again, and then this one.",
    )
    try:
        Journal.claim(rundir, history.record, ending)
    except DeposedError:
        return None
    with contextlib.suppress(SlurmError):  # a job that starts finds the ending, and exits
        commands.cancel(history.job_id)
    return ending


def state_of(other: RunDir) -> str:
    """By its journal. A folder that is gone with its parent may only be out of reach."""
    if not other.path.exists() and other.path.parent.is_dir() and not exists_uncached(other.path):
        return "deleted"
    return RunState.read(other).state


def what_became_of(state: str) -> str:
    return "has failed" if state == "failed" else f"was {state}"


def _record(rundir: RunDir, launch_epoch: int) -> Path:
    return rundir.control / f"after-{launch_epoch}.json"


def _addresses(rundir: RunDir) -> Path:
    return rundir.control / "waiters"
