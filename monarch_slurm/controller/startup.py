"""Starts a controller: it claims the journal, opens the store, and runs the supervisor."""

import contextlib
import gc
import os
import socket

from monarch_slurm.actor.host import gc_frozen
from monarch_slurm.errors import MonarchSlurmError, SlurmError
from monarch_slurm.recovery import policy
from monarch_slurm.recovery.journal_owner import JournalOwner, record_controller_loss
from monarch_slurm.run import rendezvous
from monarch_slurm.run.rendezvous import InterfaceProbe, console_address
from monarch_slurm.run.state import RunState
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir, events
from monarch_slurm.slurm.commands import switch_paths
from monarch_slurm.slurm.job import SlurmJob
from monarch_slurm.slurm.signals import SignalRecorder

# One message to each of a thousand nodes would set off many collections at the default of 700.
_GC_THRESHOLD = 20_000


def control(rundir: RunDir, job_epoch: int, takeover: list[str], signals: SignalRecorder) -> None:
    history = RunState.read(rundir)
    if history.job_epoch != job_epoch or (takeover and history.record.epoch != int(takeover[0])):
        return
    assert isinstance(history.owner, events.JobStarted)
    nodes = history.owner.nodes
    stored, job = StoredRecipe.read(rundir), SlurmJob.from_environment()
    recipe = stored.recipe
    authority = JournalOwner(rundir, history, recipe, job)
    absent = set(range(nodes)) - {*map(int, takeover[2:])}
    if takeover and not _succeed(authority, rundir, history, absent):
        return
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    authority.record(events.ControllerStarted(host=host, pid=os.getpid()))
    if not takeover:
        try:
            trial = InterfaceProbe(rundir, job_epoch, recipe.cluster.interface, nodes if job else 1)
        except MonarchSlurmError as error:
            authority.finish_or_requeue(authority.record(events.Aborted(error=str(error))))
            return
        _find_switches(authority, nodes)

    # These import torch, which takes seconds. The agents can join before the rest is imported.
    with gc_frozen():
        from monarch_slurm.actor.debugging import open_console
        from monarch_slurm.actor.network import Hub
        from monarch_slurm.controller.output import keep_output

    address = takeover[1] if takeover else trial.choose()
    hub = Hub(address, host, nodes, recipe.recovery.heartbeat_timeout)
    keep_output(hub, rundir)
    console = open_console(console_address(address) if job else address)
    authority.journal.require_current()
    rendezvous.publish(rundir, job_epoch, hub.connection_info, console)

    with gc_frozen():
        from monarch_slurm.controller.context import ControllerContext, Knowledge
        from monarch_slurm.controller.controller import Controller

    gc.set_threshold(_GC_THRESHOLD)
    history = RunState.read(rundir)
    setting = ControllerContext(
        rundir, stored, hub, authority.journal, job is not None, Knowledge.of(history)
    )
    Controller(setting, authority, history, job, signals).run()
    rundir.rendezvous(job_epoch).unlink(missing_ok=True)
    hub.close()


def _find_switches(authority: JournalOwner, nodes: int) -> None:
    if nodes > 2 and "." in os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", ""):
        with contextlib.suppress(SlurmError):
            paths = switch_paths(os.environ["SLURM_JOB_NODELIST"])
            if len(paths) == nodes and any(path != paths[0] for path in paths):
                authority.record(events.SwitchesFound(paths=paths))


def _succeed(authority: JournalOwner, rundir: RunDir, history: RunState, absent: set[int]) -> bool:
    """Whether the run goes on in this allocation."""
    action = record_controller_loss(authority, rundir, history, absent, needs_new_job=False)
    if isinstance(action, policy.Restart):
        authority.record(events.Restarted(rung=action.rung))
    else:
        authority.finish_or_requeue(action)
    return isinstance(action, policy.Restart)
