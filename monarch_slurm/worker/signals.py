"""Keeps signals from ending a user's script unsaved or unnoticed. It must not import torch.

It notes a SIGTERM that the script has handled, defers Slurm's signals while a `Loop` saves, and
shields a DataLoader's spawned workers from them.
"""

import inspect
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing import context, resource_tracker
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from monarch_slurm.actor.host import ignore_signal, is_called_by_loader, protect_loader_worker
from monarch_slurm.slurm.signals import SLURM_SIGNALS, slurm_signals_blocked

TERMINATED = 128 + signal.SIGTERM
"""The exit status of code that ended after its own handler had taken a SIGTERM."""

_handled_in: set[int] = set()
"""The pids that have handled a SIGTERM. A forked child has a new pid, so it is not in the set."""


@cache  # a standby has called it already
def watch_for_sigterm() -> None:
    """From now on, note each call of a SIGTERM handler that the code installs.

    The code may remove its handler before it exits, and asyncio takes over the wakeup descriptor,
    so the only sure way is to wrap the handler. The code never sees the wrapper.
    """
    plain_signal, plain_getsignal = signal.signal, signal.getsignal

    def unwrapped(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _NotingHandler) else handler

    def set_handler(signalnum: int, handler: Any) -> Any:
        if signalnum == signal.SIGTERM and callable(handler) and handler is not ignore_signal:
            handler = _NotingHandler(handler)
        return unwrapped(plain_signal(signalnum, handler))

    def get_handler(signalnum: int) -> Any:
        return unwrapped(plain_getsignal(signalnum))

    signal.signal, signal.getsignal = set_handler, get_handler


def take_handled_sigterm() -> bool:
    """True if a SIGTERM has reached a handler of the code since the last call."""
    was_handled = os.getpid() in _handled_in
    _handled_in.clear()
    return was_handled


@dataclass(frozen=True)
class _NotingHandler:
    handler: Callable[[int, FrameType | None], object]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        _handled_in.add(os.getpid())
        self.handler(number, frame)


@dataclass(frozen=True)
class _Wrapper:
    """Stands in for one of the script's handlers while a `Loop` runs."""

    handler: Any
    on_signal: Callable[[int, FrameType | None, Any], None]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.on_signal(number, frame, self.handler)


class DeferredSignals:
    """While a `Loop` runs, Slurm's signals reach the script's handlers only after a save.

    SIGINT and SIGHUP reach them at once, and are only noted.
    """

    def __init__(self) -> None:
        self.received: list[int] = []
        """The numbers of the signals that the controller has not yet been told of."""
        self._deferred: dict[int, Any] = {}
        self._is_deferring = True
        self._pid = os.getpid()

    def wrap_handlers(self) -> None:
        """Call this before each step, since a script may install a handler at any time."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (*SLURM_SIGNALS, signal.SIGINT, signal.SIGHUP):
            handler = signal.getsignal(number)
            can_end_script = callable(handler) or (
                handler == signal.SIG_DFL and number in SLURM_SIGNALS
            )
            if can_end_script and not (handler is ignore_signal or isinstance(handler, _Wrapper)):
                signal.signal(number, _Wrapper(handler, self._on_signal))

    def deliver(self) -> None:
        """Run the handlers of the deferred signals. They may raise, or end the process."""
        was_deferring, self._is_deferring = self._is_deferring, False
        try:
            for number in [*self._deferred]:
                _run_handler(number, None, self._deferred.pop(number))
        finally:
            self._is_deferring = was_deferring

    def unwrap_handlers(self) -> None:
        self._is_deferring = False
        if threading.current_thread() is threading.main_thread():
            for number in signal.valid_signals():
                if isinstance(wrapper := signal.getsignal(number), _Wrapper):
                    signal.signal(number, wrapper.handler)

    def _on_signal(self, number: int, frame: FrameType | None, handler: Any) -> None:
        if self._is_deferring and os.getpid() == self._pid:
            self.received.append(number)
            if number in SLURM_SIGNALS:
                self._deferred[number] = handler
                return
        _run_handler(number, frame, handler)


def _run_handler(number: int, frame: FrameType | None, handler: Any) -> None:
    if callable(handler):
        handler(number, frame or inspect.currentframe())
    else:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def protect_spawned_workers() -> None:
    """Keep Slurm's signals from ending loader workers that `spawn` or `forkserver` starts.

    Such a worker is a new interpreter, which inherits no handler but does inherit blocked signals.
    Each process is therefore started with them blocked, and sets itself up as it is unpickled. The
    fork server keeps them blocked, since its workers would end with it. The actor runtime protects
    forked workers.
    """
    for kind in (context.SpawnProcess, context.ForkServerProcess):
        kind._Popen = staticmethod(partial(_launch, kind._Popen))  # type: ignore[method-assign]


def _launch(plain_launch: Callable[[BaseProcess], Any], process: BaseProcess) -> Any:
    if is_called_by_loader():
        setup = _CallOnUnpickling(protect_loader_worker, os.getpid())
    else:
        already_blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        unblocked = {*SLURM_SIGNALS} - already_blocked
        setup = _CallOnUnpickling(signal.pthread_sigmask, signal.SIG_UNBLOCK, unblocked)
    # The set-up is unpickled first, because the target may import torch or start other processes.
    process.__dict__ = {"_monarch_slurm_setup": setup} | vars(process)
    with slurm_signals_blocked():
        resource_tracker.ensure_running()  # in its own block, since it unblocks SIGTERM
    with slurm_signals_blocked():
        return plain_launch(process)


class _CallOnUnpickling:
    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call
