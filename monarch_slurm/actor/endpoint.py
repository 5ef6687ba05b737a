"""The `@endpoint` mark, and the ways to send a message to a marked method."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, overload

import cloudpickle

from monarch_slurm.actor import messages, runtime
from monarch_slurm.actor.calls import PendingCall, ProcId, targets_by_host
from monarch_slurm.actor.channel import Port, open_answer
from monarch_slurm.actor.future import Future
from monarch_slurm.actor.messages import Address, Answer
from monarch_slurm.actor.shape import Extent, ValueMesh

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


class EndpointProperty(Generic[P, R]):
    """A method marked with `@endpoint`."""

    def __init__(self, method: Callable[..., Any], explicit_response_port: bool) -> None:
        if inspect.iscoroutinefunction(method):
            raise ValueError(f"{method.__qualname__}: async endpoints are not supported.")
        self.method = method
        self.explicit_response_port = explicit_response_port

    def check_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        supplied = (None, None) if self.explicit_response_port else (None,)
        check_signature(self.method, (*supplied, *args), kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Endpoint[P, R]":
        # A mesh has its actor's type, so this is what type checkers must see on it.
        return self if instance is None else self.method.__get__(instance)  # type: ignore[return-value]


def check_signature(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"{function.__qualname__}(): {error}") from None


@overload
def endpoint(method: Callable[Concatenate[Any, P], R], /) -> EndpointProperty[P, R]: ...
@overload
def endpoint(
    *, explicit_response_port: Literal[True]
) -> Callable[[Callable[Concatenate[Any, Port[R], P], None]], EndpointProperty[P, R]]: ...
def endpoint(method: Any = None, /, *, explicit_response_port: bool = False) -> Any:
    """Let meshes call this method.

    With `explicit_response_port`, it gets a Port after `self`, on which it may reply later.
    """
    if method is None:
        return lambda method: EndpointProperty(method, explicit_response_port)
    return EndpointProperty(method, explicit_response_port)


class Endpoint(Generic[P, R]):
    """A method of every actor in a mesh. Each verb sends at once, in the order of the calls."""

    def __init__(
        self,
        actor: str,
        name: str,
        marked: EndpointProperty[P, R],
        extent: Extent,
        procs: Sequence[ProcId],
    ) -> None:
        self._actor = actor
        self._name = name
        self._marked = marked
        self._extent = extent
        self._targets = targets_by_host(procs)

    def call(self, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """All actors' replies. Waits for every one, then raises the lowest rank's error."""
        return self._ask(
            args, kwargs, lambda answers: ValueMesh(self._extent, [*map(open_answer, answers)])
        )

    def call_one(self, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """The reply of the mesh's only actor."""
        if self._extent.nelements != 1:
            raise ValueError(
                f"call_one needs a mesh of one actor, not {self._extent}. Slice it, or use call."
            )
        return self._ask(args, kwargs, lambda answers: open_answer(answers[0]))

    def broadcast(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Send to all actors, with no reply. An exception fails the actor that raised it."""
        self._send(self._pack(args, kwargs), None)

    def _ask(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], combine: Callable[[list[Answer]], T]
    ) -> Future[T]:
        payload = self._pack(args, kwargs)
        pending = PendingCall(self._targets, combine)
        self._send(payload, pending.address)
        return pending.future

    def _pack(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        self._marked.check_arguments(args, kwargs)
        payload: bytes = cloudpickle.dumps((args, kwargs))
        return payload

    def _send(self, payload: bytes, reply: Address | None) -> None:
        call = messages.Call(self._actor, self._name, payload, self._extent, reply)
        for host, targets in self._targets.items():
            runtime.current().send(messages.Cast(host, targets, call))
