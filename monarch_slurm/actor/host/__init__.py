"""What a host does: it starts, watches and ends its procs, and relays their messages."""

from monarch_slurm.actor.failure import format_user_traceback
from monarch_slurm.actor.host.linux import (
    describe_exit,
    die_with_parent,
    ignore_signal,
    is_called_by_loader,
    protect_loader_worker,
)
from monarch_slurm.actor.host.output import CappedLog, format_line, format_ranks
from monarch_slurm.actor.host.process import ProcSettings
from monarch_slurm.actor.host.relay import Relay, current_relay
from monarch_slurm.actor.host.warm_start import ForkServer, Standby, StandbyPool, gc_frozen
from monarch_slurm.actor.instance import ProcessExit
from monarch_slurm.actor.supervision import as_main_program
from monarch_slurm.actor.transport.messages import OutputLine
from monarch_slurm.actor.transport.serialization import memfd_create

__all__ = [
    "CappedLog", "ForkServer", "OutputLine", "ProcSettings", "ProcessExit", "Relay", "Standby",
    "StandbyPool", "as_main_program", "current_relay", "describe_exit", "die_with_parent",
    "format_line", "format_ranks", "format_user_traceback", "gc_frozen", "ignore_signal",
    "is_called_by_loader", "memfd_create", "protect_loader_worker",
]  # fmt: skip
