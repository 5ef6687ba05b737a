"""The signals that Slurm sends, and handlers that only record them for a loop to act on."""

import contextlib
import signal
from collections import deque
from collections.abc import Iterable, Iterator

SLURM_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
"""Slurm sends these to every process of a job step at once, before it ends the step."""


@contextlib.contextmanager
def slurm_signals_blocked() -> Iterator[None]:
    """Blocks Slurm's signals. A process started meanwhile keeps them blocked until it unblocks."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, SLURM_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class SignalRecorder:
    """Handles some signals by queueing them, until `restore` brings back the former handlers."""

    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        self._noted: deque[int] = deque()
        self._former = {number: signal.getsignal(number) for number in numbers}
        for number in self._former:
            signal.signal(number, lambda received, _: self._noted.append(received))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

    def take(self) -> int | None:
        return self._noted.popleft() if self._noted else None

    def restore(self) -> None:
        for number, handler in self._former.items():
            signal.signal(number, handler or signal.SIG_DFL)  # None if Python did not set it
