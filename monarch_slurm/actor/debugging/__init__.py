"""Stack dumps and breakpoints of a running program."""

from monarch_slurm.actor.debugging.console import (
    Pause,
    any_actor_paused,
    attach_console,
    open_console,
    set_pause_handler,
)
from monarch_slurm.actor.debugging.stacks import collect_stacks, describe_stacks, stopped_procs

__all__ = [
    "Pause", "any_actor_paused", "attach_console", "collect_stacks", "describe_stacks",
    "open_console", "set_pause_handler", "stopped_procs",
]  # fmt: skip
