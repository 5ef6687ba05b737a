"""The top of the supervision tree: a main program, and how a failure or its exit ends it."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from queue import Queue

from monarch_slurm.actor import runtime
from monarch_slurm.actor.failure import MeshFailure
from monarch_slurm.actor.future import Future, run_in_background
from monarch_slurm.actor.messages import LastWords
from monarch_slurm.actor.ownership import STOP_SECONDS, Owner, scope

_GRACE_SECONDS = 10
_HURRIED_STOP_SECONDS = 2


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive) or "ipykernel" in sys.modules


class Root(Owner):
    name = "main"

    def __init__(self) -> None:
        super().__init__()
        self.fatal: MeshFailure | None = None
        self._failures: Queue[MeshFailure] = Queue()
        self._has_thread = threading.Lock()
        self._is_finishing = False

    def supervise(self, failure: MeshFailure) -> None:
        self._failures.put(failure)
        if self._has_thread.acquire(blocking=False):
            threading.Thread(target=self._call_hook, name="supervisor", daemon=True).start()

    def _call_hook(self) -> None:
        while True:
            failure = self._failures.get()
            try:
                if self.fatal is None:
                    sys.modules["monarch_slurm.actor"].unhandled_fault_hook(failure)
            except BaseException as raised:
                self._give_up(failure, raised)
            self._failures.task_done()

    def _give_up(self, failure: MeshFailure, raised: BaseException) -> None:
        if relay := runtime.current_runtime().relay:
            relay.output.flush()
        if not isinstance(raised, SystemExit):
            sys.excepthook(type(raised), raised, raised.__traceback__)
        print(f"Unhandled failure: {failure.report()}", file=sys.stderr, flush=True)
        if is_interactive():
            return
        self.fatal = failure
        threading.Thread(target=self._end_program, daemon=True).start()

    def _end_program(self) -> None:
        time.sleep(0.2)  # a call that the failure broke gives the better traceback
        main = threading.main_thread()
        if not self._is_finishing and main.is_alive() and main.ident:
            signal.pthread_kill(main.ident, signal.SIGINT)
        time.sleep(_GRACE_SECONDS)
        if not self._is_finishing:  # the program caught the interrupt, or cannot get it
            atexit._run_exitfuncs()
            exit_now(1)

    def finish(self, *, in_a_hurry: bool) -> MeshFailure | None:
        """Stop all that the program owns. Returns the failure that it did not handle."""
        self._is_finishing = True
        run_in_background(self._failures.join)._wait(STOP_SECONDS)
        self.stop_charges(_HURRIED_STOP_SECONDS if in_a_hurry or self.fatal else STOP_SECONDS)
        run_in_background(self._failures.join)._wait(STOP_SECONDS)
        return self.fatal


@contextlib.contextmanager
def as_main_program() -> Iterator[None]:
    """For an actor on a proc's main thread: the code inside is the top of a tree of its own."""
    here = runtime.current_runtime()
    here.main = (here.host, here.proc)
    outer, is_done = scope.set(None), False
    try:
        yield
        is_done = True
    finally:
        fatal = here.residents.root.finish(in_a_hurry=not is_done)
        scope.reset(outer)
        if fatal:
            here.send(LastWords(here.host, here.proc, f"It did not handle this: {fatal.report()}"))
            sys.exit(1)


def exit_now(status: int) -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def shutdown_context() -> Future[None]:
    """Stop all that the main program has spawned. It happens by itself at exit."""
    return run_in_background(runtime.current_runtime().residents.root.stop_charges)
