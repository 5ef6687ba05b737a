"""Actors of which a program has one for each name."""

import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from monarch_slurm.actor import runtime
from monarch_slurm.actor.actor_mesh import Actor
from monarch_slurm.actor.calls import expect_all, open_answer, signal_all, targets_of
from monarch_slurm.actor.failure import MeshFailure
from monarch_slurm.actor.future import Future
from monarch_slurm.actor.messages import SERVICE
from monarch_slurm.actor.ownership import Owner, scope
from monarch_slurm.actor.payload import pack
from monarch_slurm.actor.proc_mesh import this_proc

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")

_controllers: dict[str, Any] = {}
_lock = threading.Lock()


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
    targets = targets_of([(0, runtime.current_runtime().main)])
    payload = pack((_controller, (name, Class, args, kwargs)))
    reply, future = expect_all(targets, lambda answers: open_answer(answers[0]))
    signal_all(targets, SERVICE, "get_or_spawn_controller", reply, payload)
    return future


def _controller(name: str, cls: type[Actor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    root = runtime.current_runtime().residents.root
    with _lock:
        if name not in _controllers:
            shield = _Shield()
            scope.set((shield, 0, ([], [])))
            mesh = this_proc().spawn(name, cls, *args, **kwargs)
            root.charges.update(shield.charges)
            _controllers[name] = mesh, shield
    mesh, shield = _controllers[name]
    if shield.failure:
        raise ValueError(f"The controller {name!r} has failed: {shield.failure.reason}")
    return mesh
