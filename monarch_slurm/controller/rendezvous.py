"""How the agents find the controller."""

import contextlib
from dataclasses import asdict

from monarch_slurm.actor.doorway import ConnectionInfo
from monarch_slurm.rundir import RunDir, exists_uncached, known_fields, read_json, write_json


def publish(
    rundir: RunDir, job_epoch: int, connection_info: ConnectionInfo, console: ConnectionInfo
) -> None:
    for stale in (*rundir.control.glob("rendezvous-*.json"), *rundir.control.glob("agents/*")):
        if stale != rundir.rendezvous(job_epoch) and not stale.name.startswith(f"{job_epoch}-"):
            stale.unlink(missing_ok=True)
    content = {"store": asdict(connection_info), "console": asdict(console)}
    path = rundir.rendezvous(job_epoch)
    rundir.write_with_reserve(lambda: write_json(path, content, private=True))


def look_up(rundir: RunDir, job_epoch: int, what: str = "store") -> ConnectionInfo | None:
    with contextlib.suppress(OSError):  # it is removed when the job ends
        if exists_uncached(path := rundir.rendezvous(job_epoch)):
            return ConnectionInfo(**known_fields(ConnectionInfo, read_json(path)[what]))
    return None
