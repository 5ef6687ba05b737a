"""What SIGTERM means to a fork of a proc that ignores it."""

import os
import signal
import sys
import threading
import traceback

from monarch_slurm.actor.lifeline import ignore_signal

_LOADER_MODULES = {
    "torch.utils.data.dataloader",
    "torchdata.stateful_dataloader.stateful_dataloader",
}


def restore_sigterm_in_forks() -> None:
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    if signal.getsignal(signal.SIGTERM) is ignore_signal:  # or `terminate()` would do nothing
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if is_called_by_loader():
        protect_loader_worker(os.getppid())


def is_called_by_loader() -> bool:
    return any(
        frame.f_globals.get("__name__") in _LOADER_MODULES
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def protect_loader_worker(parent: int) -> None:
    """Make this process ignore a scheduler's signals, but for a SIGTERM from `parent`.

    A scheduler signals every process. A worker's death would end its rank before the last save.
    """
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # the script's handlers may exit
        signal.signal(number, ignore_signal)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_heed_only, args=(parent,), daemon=True).start()


def _heed_only(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)
