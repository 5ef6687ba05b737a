"""Signal handlers that only take note. A loop acts on the note when it is safe to."""

import signal
from collections import deque
from collections.abc import Iterable

SLURM_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
"""Slurm sends these to every process of a step at once, ahead of ending it."""


class NotedSignals:
    def __init__(self, numbers: Iterable[signal.Signals]) -> None:
        self._noted: deque[int] = deque()
        for number in numbers:
            signal.signal(number, lambda received, _: self._noted.append(received))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

    def take(self) -> int | None:
        return self._noted.popleft() if self._noted else None
