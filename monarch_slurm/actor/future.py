"""A result that arrives later."""

import math
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

R = TypeVar("R")


class Future(Generic[R]):
    """The outcome of a call. It can be read any number of times, and a timeout cancels nothing."""

    def __init__(self) -> None:
        self._gate = threading.Lock()  # far cheaper than an Event
        self._gate.acquire()
        self._produce: Callable[[], R] | None = None
        self._outcome: tuple[R] | None = None

    def _settle(self, produce: Callable[[], R]) -> None:
        """`produce` returns the value or raises, on the reader's thread: unpickling can be slow."""
        self._produce = produce
        self._gate.release()

    def _fail(self, error: BaseException) -> None:
        def produce() -> R:
            raise error

        self._settle(produce)

    def get(self, timeout: float | None = None) -> R:
        """Wait for the value, and raise what the call raised."""
        if timeout is not None and not 0 <= timeout < math.inf:
            raise ValueError(f"timeout must be finite and not negative, not {timeout}.")
        if self._produce is None:
            if not self._gate.acquire(timeout=-1 if timeout is None else timeout):
                raise TimeoutError(f"No result within {timeout} s.")
            self._gate.release()
        assert self._produce is not None
        if self._outcome is None:
            self._outcome = (self._produce(),)
        return self._outcome[0]
