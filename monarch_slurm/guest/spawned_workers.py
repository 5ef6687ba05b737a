"""Keeps Slurm's signals from ending a loader's workers that `spawn` or `forkserver` has started.

Such a worker is a new interpreter, so it inherits no handler, but it does inherit blocked signals.
Each process is therefore started with them blocked, and then sets itself up as it is unpickled.
The fork server keeps them blocked, since its workers would end with it. Forked workers are
protected by `actor/forks.py`.
"""

import os
import signal
from collections.abc import Callable
from functools import partial
from multiprocessing import context, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from monarch_slurm.actor.forks import is_called_by_loader, protect_loader_worker
from monarch_slurm.slurm.signals import SLURM_SIGNALS, slurm_signals_blocked


def protect_spawned_workers() -> None:
    for kind in (context.SpawnProcess, context.ForkServerProcess):
        kind._Popen = staticmethod(partial(_launch, kind._Popen))  # type: ignore[method-assign]


def _launch(plain_launch: Callable[[BaseProcess], Any], process: BaseProcess) -> Any:
    if is_called_by_loader():
        setup = _CallOnUnpickling(protect_loader_worker, os.getpid())
    else:
        already_blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        unblocked = {*SLURM_SIGNALS} - already_blocked
        setup = _CallOnUnpickling(signal.pthread_sigmask, signal.SIG_UNBLOCK, unblocked)
    # It goes first, because unpickling the target may import torch or start other processes.
    process.__dict__ = {"_monarch_slurm_setup": setup} | vars(process)
    with slurm_signals_blocked():
        resource_tracker.ensure_running()  # apart from the launch, because it unblocks SIGTERM
    with slurm_signals_blocked():
        return plain_launch(process)


class _CallOnUnpickling:
    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call
