"""Keeps a script's own signal handlers from ending it unsaved or unnoticed. It imports no torch."""

import contextlib
import inspect
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from monarch_slurm.actor.lifeline import ignore_signal
from monarch_slurm.slurm.signals import SLURM_SIGNALS

TERMINATED = 128 + signal.SIGTERM
"""The exit status of code that ended after its own handler had taken a SIGTERM."""

_sigterm_pipe: int | None = None


def watch_for_sigterm() -> None:
    """Have Python note each signal in a pipe, whichever handler the code installs later."""
    global _sigterm_pipe
    _sigterm_pipe, writing_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writing_end, warn_on_full_buffer=False)
    # A pool terminates its forked workers in the normal course of things.
    os.register_at_fork(after_in_child=_stop_watching)


def _stop_watching() -> None:
    global _sigterm_pipe
    _sigterm_pipe = None
    signal.set_wakeup_fd(-1)


def take_handled_sigterm() -> bool:
    """True if the code has a SIGTERM handler, and that signal has come since the last call."""
    numbers = b""
    with contextlib.suppress(BlockingIOError):
        while _sigterm_pipe is not None and (more := os.read(_sigterm_pipe, 65536)):
            numbers += more
    return signal.SIGTERM in numbers and signal.getsignal(signal.SIGTERM) is not ignore_signal


@dataclass(frozen=True)
class _Wrapper:
    """Is installed in place of one of the script's handlers."""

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
