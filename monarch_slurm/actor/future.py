"""`Future`, the result of a call, which arrives later."""

import contextlib
import inspect
import math
import sys
import threading
import time
import warnings
from collections.abc import Callable, Generator
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    import asyncio

R = TypeVar("R")

cannot_await: ContextVar[bool] = ContextVar("cannot_await", default=False)
"""True in an async actor's `__init__`, where blocking is the only way to wait."""


class Future(Generic[R]):
    """A call's outcome. `get` and `await` can be repeated. A timeout does not cancel the call."""

    def __init__(self, *, _ours: bool = False) -> None:
        if not _ours:
            raise TypeError("A Future comes from a call, and cannot be made.")
        self._produce: Callable[[], R] | None = None
        self._outcome: tuple[R] | None = None
        self._waiters: list[Callable[[], object]] = []
        self._before_waiting: Callable[[], None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("it is a Future, so get() or await it first")

    def _settle(self, produce: Callable[[], R]) -> None:
        """Completes the future. `produce` runs on the reader's thread, as unpickling is slow."""
        self._produce = produce
        for wake in self._waiters.copy():
            wake()

    def done(self) -> bool:
        """Returns whether the outcome has arrived, without waiting."""
        return self._produce is not None

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for the outcome, and returns whether it has arrived. It raises nothing."""
        if self.done():
            return True
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        gate = threading.Lock()  # far cheaper than an Event
        gate.acquire()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The gate was already released.
                gate.release()

        self._waiters.append(wake)
        try:
            while not self.done() and (left := deadline - time.monotonic()) > 0:
                gate.acquire(timeout=min(left, threading.TIMEOUT_MAX))
        finally:
            self._waiters.remove(wake)
        return self.done()

    def _value(self) -> R:
        if self._outcome is None:
            produce = self._produce
            assert produce is not None
            outcome = self._outcome = (produce(),)
            self._produce = lambda: outcome[0]  # frees the payloads
        return self._outcome[0]

    def _require(self, timeout: float | None) -> None:
        if timeout is not None and not 0 <= timeout < math.inf:
            raise ValueError(f"timeout must be finite and not negative, not {timeout}.")
        if self.done():
            return
        if self._before_waiting:
            self._before_waiting()
        loops = sys.modules.get("asyncio.events")
        is_in_loop = loops and loops._get_running_loop()
        if is_in_loop and not cannot_await.get() and "ipykernel" not in sys.modules:
            warnings.warn("get() blocks the running event loop. Use await.", stacklevel=3)
        if not self.wait(timeout):
            raise TimeoutError(f"No result within {timeout} s.")

    def get(self, timeout: float | None = None) -> R:
        """Waits for the value and returns it, or raises what the call raised."""
        self._require(timeout)
        return self._value()

    result = get

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Waits for the outcome, and returns the error that `get` would raise, if any."""
        self._require(timeout)
        try:
            self._value()
        except Exception as error:
            return error
        return None

    async def _awaited(self) -> R:
        import asyncio

        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        self._waiters.append(wake)
        try:
            while not self.done():
                if self._before_waiting:
                    self._before_waiting()
                await woken.wait()
                woken.clear()
        finally:
            self._waiters.remove(wake)
        return self._value()

    def __await__(self) -> Generator[Any, None, R]:
        return self._awaited().__await__()

    def as_asyncio(self) -> "asyncio.Future[R]":
        """Wraps this future for `asyncio.wait` and the like. An event loop must be running."""
        import asyncio

        return asyncio.get_running_loop().create_task(self._awaited())


def run_if_coroutine(result: Any) -> Any:
    """Returns the result of a function that may be `async def`, running it if it is a coroutine."""
    if not inspect.iscoroutine(result):
        return result
    import asyncio

    return asyncio.run(result)


def run_in_background(work: Callable[[], R]) -> Future[R]:
    """Runs `work` on a new thread, and returns a future of its result."""
    future: Future[R] = Future(_ours=True)

    def run() -> None:
        try:
            value = work()
        except Exception as error:
            future._settle(partial(_raise, error))
        else:
            future._settle(lambda: value)

    threading.Thread(target=run, daemon=True).start()
    return future


def _raise(error: Exception) -> Any:
    raise error
