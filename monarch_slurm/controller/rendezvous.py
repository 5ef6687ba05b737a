"""How the agents find the controller."""

import contextlib
from dataclasses import asdict

from monarch_slurm.actor.doorway import Invitation
from monarch_slurm.rundir import RunDir, is_listed, known_fields, read_json, write_json


def publish(rundir: RunDir, job_epoch: int, invitation: Invitation, console: Invitation) -> None:
    for stale in (*rundir.control.glob("rendezvous-*.json"), *rundir.control.glob("agents/*")):
        if stale != rundir.rendezvous(job_epoch) and not stale.name.startswith(f"{job_epoch}-"):
            stale.unlink(missing_ok=True)
    content = {"store": asdict(invitation), "console": asdict(console)}
    path = rundir.rendezvous(job_epoch)
    rundir.write_with_reserve(lambda: write_json(path, content, private=True))


def look_up(rundir: RunDir, job_epoch: int, what: str = "store") -> Invitation | None:
    with contextlib.suppress(OSError):  # it is removed when the job ends
        if is_listed(path := rundir.rendezvous(job_epoch)):
            return Invitation(**known_fields(Invitation, read_json(path)[what]))
    return None
