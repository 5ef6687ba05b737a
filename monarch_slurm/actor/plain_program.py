"""Starts and ends a plain program: a script, REPL or notebook that uses actors outside a run."""

import atexit
import os
import secrets
import socket
import sys
from collections.abc import Callable

from monarch_slurm.actor.debugging.console import open_local_console
from monarch_slurm.actor.host.process import ProcSettings
from monarch_slurm.actor.host.relay import Relay, become_host
from monarch_slurm.actor.supervision import root
from monarch_slurm.actor.transport.messages import MAIN_HOST
from monarch_slurm.actor.transport.tcp import LOOPBACK


def start_plain_program() -> None:
    """Makes this process a host of its own, and arranges for its meshes to stop at exit."""
    key = secrets.token_bytes(32)
    relay = become_host(MAIN_HOST, socket.gethostname(), LOOPBACK, key, ProcSettings())
    open_local_console()
    atexit.register(_finish, relay, os.getpid())


def _finish(relay: Relay, pid: int) -> None:
    if os.getpid() != pid:  # A fork, such as a loader's worker, inherits this exit hook.
        return
    try:
        fatal = root.finish(quickly=hasattr(sys, "last_value"))
    finally:
        relay.close()
    if fatal:
        # An exit hook cannot set the exit status. This object's `__del__` does, after all hooks.
        sys.modules[__name__ + ".exit"] = _ExitOnRelease()  # type: ignore[assignment]


class _ExitOnRelease:
    def __del__(self, exit_: Callable[[int], None] = os._exit) -> None:
        exit_(1)
