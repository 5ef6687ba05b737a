"""Injects real faults into the controller's own run, during a rehearsal."""

import os
import signal
import sys

from monarch_slurm.actor import RELAY_PROC, run_on_procs
from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.checkpoint.snapshot_store import STORE
from monarch_slurm.controller.context import GenerationContext, GenerationView
from monarch_slurm.rundir import events, journal, read_json

_SETTLE_SECONDS = 0.3


class FaultInjector:
    """Injects at most one fault into a generation, which does not train past the fault's step."""

    def __init__(self, context: GenerationContext) -> None:
        self.is_rehearsal = context.rundir.rehearsal.exists()
        self._context = context
        self._step: int | None = None
        self._fault = ""
        if self.is_rehearsal:
            left = read_json(context.rundir.rehearsal)["faults"][self._count_injected() :]
            self._step, self._fault = left[0] if left else (None, "")

    def step_after(self, first_step: int) -> int | None:
        """Return the fault's step, after `first_step` so that joining replicas have trained."""
        self._step = self._step and max(self._step, first_step + 1)
        return self._step

    def inject_if_due(self, view: GenerationView) -> None:
        context = self._context
        if not (self._fault and view.steps and view.step == self._step):
            return
        if context.clock.now() - view.steps.heard_at < _SETTLE_SECONDS:
            return
        fault, self._fault, before = self._fault, "", self._count_injected()
        context.notify(events.FaultInjected(fault=fault, step=view.step))
        while self._count_injected() == before:  # so no later controller repeats the fault
            context.require_current()
            context.clock.sleep(0.02)
        host, proc = view.proc_ids()[-1]
        if fault == "corrupt checkpoint":
            self._corrupt_newest_checkpoint()
            run_on_procs(view.proc_ids(), _signal_self, signal.SIGKILL)  # no replica may survive
        if fault == "controller":
            _signal_self(signal.SIGKILL)
        number = signal.SIGSTOP if fault == "hang" else signal.SIGKILL
        run_on_procs([(host, RELAY_PROC if fault == "node" else proc)], _signal_self, number)

    def _count_injected(self) -> int:
        entries = journal.read(self._context.rundir).entries
        return sum(isinstance(event, events.FaultInjected) for _, event in entries)

    def _corrupt_newest_checkpoint(self) -> None:
        """Flip a bit in the newest checkpoint, and drop the snapshots so that it will be read."""
        shard = max(list_checkpoints(self._context.rundir)[-1].path.glob("*.distcp"))
        with shard.open("r+b") as file:
            byte = os.pread(file.fileno(), 1, middle := shard.stat().st_size // 2)
            os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), middle)
        agents = [(host, RELAY_PROC) for host in self._context.pool.hub.hosts.values()]
        run_on_procs(agents, STORE.keep_only, None, sys.maxsize).get()


def _signal_self(number: int) -> None:
    os.kill(os.getpid(), number)
