"""The top of the supervision tree: a main program, and how a failure or its exit ends it."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from queue import Queue
from typing import Any, ParamSpec, TypeVar

from monarch_slurm.actor import runtime
from monarch_slurm.actor.actor_mesh import Actor
from monarch_slurm.actor.calls import expect_all, open_answer, signal_all, targets_of
from monarch_slurm.actor.failure import MeshFailure
from monarch_slurm.actor.future import Future, in_background
from monarch_slurm.actor.messages import SERVICE, LastWords
from monarch_slurm.actor.ownership import STOP_SECONDS, Owner, scope
from monarch_slurm.actor.payload import pack
from monarch_slurm.actor.proc_mesh import this_proc

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")

_GRACE_SECONDS = 10
_HURRIED_STOP_SECONDS = 2


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or bool(sys.flags.interactive) or "ipykernel" in sys.modules


class Root(Owner):
    name = "main"

    def __init__(self) -> None:
        super().__init__()
        self.fatal: MeshFailure | None = None
        self.controllers: dict[str, Any] = {}
        self.controllers_lock = threading.Lock()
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
        if relay := runtime.current().relay:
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
        in_background(self._failures.join)._wait(STOP_SECONDS)
        self.stop_charges(_HURRIED_STOP_SECONDS if in_a_hurry or self.fatal else STOP_SECONDS)
        in_background(self._failures.join)._wait(STOP_SECONDS)
        return self.fatal


@contextlib.contextmanager
def as_main_program() -> Iterator[None]:
    """For an actor on a proc's main thread: the code inside is the top of a tree of its own."""
    here = runtime.current()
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
    return in_background(runtime.current().residents.root.stop_charges)


class _Shield(Owner):
    """Owns a controller, whose failure is not the program's."""

    name = "main"

    def __init__(self) -> None:
        super().__init__()
        self.failure: MeshFailure | None = None

    def supervise(self, failure: MeshFailure) -> None:
        self.failure = failure


def get_or_spawn_controller(
    name: str, Class: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs
) -> Future[A]:
    """The program's one actor of this name, in the main process. The first caller builds it."""
    targets = targets_of([(0, runtime.current().main)])
    payload = pack((_controller, (name, Class, args, kwargs)))
    reply, future = expect_all(targets, lambda answers: open_answer(answers[0]))
    signal_all(targets, SERVICE, "get_or_spawn_controller", reply, payload)
    return future


def _controller(name: str, cls: type[Actor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    root = runtime.current().residents.root
    with root.controllers_lock:
        if name not in root.controllers:
            shield = _Shield()
            scope.set((shield, 0, ([], [])))
            mesh = this_proc().spawn(name, cls, *args, **kwargs)
            root.charges.update(shield.charges)
            root.controllers[name] = mesh, shield
    mesh, shield = root.controllers[name]
    if shield.failure:
        raise ValueError(f"The controller {name!r} has failed: {shield.failure.reason}")
    return mesh
