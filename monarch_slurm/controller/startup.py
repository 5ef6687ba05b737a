"""Starts a controller: it claims the journal, opens the store for the agents, and runs the loop."""

import contextlib
import gc
import logging
import os
import shlex
import socket

from monarch_slurm.actor.host import CappedLog, OutputLine, format_line, gc_frozen
from monarch_slurm.errors import MonarchSlurmError, SlurmError
from monarch_slurm.recovery.journal_owner import JournalOwner
from monarch_slurm.run import rendezvous
from monarch_slurm.run.state import RunState
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir, events
from monarch_slurm.slurm.commands import switch_paths
from monarch_slurm.slurm.job import SlurmJob
from monarch_slurm.slurm.signals import SignalRecorder

logger = logging.getLogger(__name__)

# At Python's default of 700, a message to each of 1,000 nodes would set off many collections.
_GC_THRESHOLD = 20_000


def control(rundir: RunDir, job_epoch: int, takeover: list[str], signals: SignalRecorder) -> None:
    """Run the job's controller. `takeover` has the takeover's arguments, or is empty at first."""
    state = RunState.read(rundir)
    if state.job_epoch != job_epoch or (takeover and state.record.epoch != int(takeover[0])):
        return
    assert isinstance(state.owner, events.JobStarted)
    nodes, stored, job = state.owner.nodes, StoredRecipe.read(rundir), SlurmJob.from_environment()
    owner = JournalOwner(rundir, state, stored.recipe, job)
    if takeover:
        absent = set(range(nodes)) - {*map(int, takeover[2:])}
        if not owner.restart_or_leave(owner.record_controller_loss(absent, needs_new_job=False)):
            return
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    owner.record(events.ControllerStarted(host=host, pid=os.getpid()))
    if not takeover:
        try:
            interface = stored.recipe.cluster.interface
            probe = rendezvous.InterfaceProbe(rundir, job_epoch, interface, nodes if job else 1)
        except MonarchSlurmError as error:
            owner.finish_or_requeue(owner.record(events.Aborted(error=str(error))))
            return
        _record_switches(owner, nodes)

    # These import torch, which takes seconds. The agents can join before the rest is imported.
    with gc_frozen():
        from monarch_slurm.actor.debugging import open_console, set_pause_handler
        from monarch_slurm.actor.network import Hub

    address = takeover[1] if takeover else probe.choose()
    hub = Hub(address, host, nodes, stored.recipe.recovery.heartbeat_timeout)
    hub.send_output_to(lambda lines: _write_output(rundir, lines))
    advice = f"Attach with: monarch-slurm debug {shlex.quote(str(rundir))}"
    set_pause_handler(lambda pause: hub.add_output("breakpoint", f"{pause} is paused. {advice}"))
    console = open_console(rendezvous.console_address(address) if job else address)
    owner.journal.require_current()
    rendezvous.publish(rundir, job_epoch, hub.connection_info, console)

    with gc_frozen():
        from monarch_slurm.controller.context import ControllerContext
        from monarch_slurm.controller.controller import Controller
        from monarch_slurm.controller.timing import Clock, Timeouts
        from monarch_slurm.controller.worker_pool import WorkerPool

    gc.set_threshold(_GC_THRESHOLD)
    pool = WorkerPool(hub, clock := Clock())
    context = ControllerContext(
        rundir, stored, state, owner.journal, pool, job is not None, clock, Timeouts()
    )
    Controller(context, owner, job, signals).run()
    rundir.rendezvous(job_epoch).unlink(missing_ok=True)
    hub.close()


def _write_output(rundir: RunDir, lines: list[OutputLine]) -> None:
    with contextlib.closing(CappedLog(rundir.output_log)) as log:
        log.write("".join(map(format_line, lines)).encode(errors="replace"))


def _record_switches(owner: JournalOwner, nodes: int) -> None:
    if nodes > 2 and "." in os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", ""):
        try:
            paths = switch_paths(os.environ["SLURM_JOB_NODELIST"])
        except SlurmError as error:
            logger.warning("Cannot order the nodes by their switches: %s", error)
            return
        if len(paths) == nodes and any(path != paths[0] for path in paths):
            owner.record(events.SwitchesFound(paths=paths))
