"""The faults of a rehearsal, which the controller brings on its own run. Each is a real one."""

import os
import signal
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from monarch_slurm.actor import RELAY_PROC, run_on_procs
from monarch_slurm.checkpoint import snapshot_store
from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.controller.context import ControllerContext
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import events, read_json

if TYPE_CHECKING:
    from monarch_slurm.controller.generation import Generation

_SETTLE_SECONDS = 0.3


def _signal_self(number: int) -> None:
    os.kill(os.getpid(), number)


class FaultInjector:
    """A generation suffers at most one fault, and trains no further than its step."""

    def __init__(self, setting: ControllerContext, tell: Callable[[events.Event], None]) -> None:
        self._setting = setting
        self._tell = tell
        self.is_rehearsal = setting.rundir.rehearsal.exists()
        self._step: int | None = None
        self._fault = ""
        if self.is_rehearsal:
            left = read_json(setting.rundir.rehearsal)["faults"][self._injected() :]
            self._step, self._fault = left[0] if left else (None, "")

    def ceiling_after(self, first_step: int) -> int | None:
        """At least one step on, or a replica that has just joined would never count as back."""
        self._step = self._step and max(self._step, first_step + 1)
        return self._step

    def _injected(self) -> int:
        entries = RunState.read(self._setting.rundir).record.entries
        return sum(isinstance(event, events.FaultInjected) for _, event in entries)

    def inject_if_due(self, generation: "Generation") -> None:
        leases = generation.leases
        if not (self._fault and leases and generation.procs and generation.step == self._step):
            return
        if (
            not generation.is_whole
            or leases.is_saving
            or time.monotonic() - leases.heard_at < _SETTLE_SECONDS
        ):
            return
        fault, self._fault, before = self._fault, "", self._injected()
        self._tell(events.FaultInjected(fault=fault, step=generation.step))
        while self._injected() == before:  # a successor must not inject it again
            generation._require_wanted()
            time.sleep(0.02)
        host, proc = generation.procs.proc_ids[-1]
        if fault == "corrupt checkpoint":
            self._corrupt_newest_checkpoint()
            run_on_procs(
                generation.procs.proc_ids, _signal_self, signal.SIGKILL
            )  # no replica is left
        if fault == "controller":
            _signal_self(signal.SIGKILL)
        number = signal.SIGSTOP if fault == "hang" else signal.SIGKILL
        run_on_procs([(host, RELAY_PROC if fault == "node" else proc)], _signal_self, number)

    def _corrupt_newest_checkpoint(self) -> None:
        """The snapshots go too, or the disk would not be read."""
        shard = max(list_checkpoints(self._setting.rundir)[-1].path.glob("*.distcp"))
        with shard.open("r+b") as file:
            byte = os.pread(file.fileno(), 1, middle := shard.stat().st_size // 2)
            os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), middle)
        agents = [(host, RELAY_PROC) for host in self._setting.hub.hosts.values()]
        run_on_procs(agents, snapshot_store.STORE.keep_only, None, sys.maxsize).get()
