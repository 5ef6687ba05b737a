"""Has a new worker wait for those of its node that were killed, as it needs their memory."""

import time

from monarch_slurm.actor import runtime
from monarch_slurm.actor.calls import run_on_procs
from monarch_slurm.actor.messages import RELAY_PROC

EXIT_SECONDS = 60


def are_predecessors_gone() -> bool:
    """In a worker. False if one has outlived SIGKILL for too long."""
    return run_on_procs([(runtime.current_runtime().host, RELAY_PROC)], _await_ends).get()[0]


def _await_ends() -> bool:
    relay, deadline = runtime.current_runtime().relay, time.monotonic() + EXIT_SECONDS
    while relay and relay.has_procs_ending():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True
