"""The decorators that make a method an endpoint, and what callers need to know of a class."""

import inspect
import pickle
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

from monarch_slurm.actor.channel import Port

if TYPE_CHECKING:
    from monarch_slurm.actor.sending import Endpoint

P = ParamSpec("P")
R = TypeVar("R")


class EndpointProperty(Generic[P, R]):
    """A method marked with `@endpoint`."""

    def __init__(self, method: Callable[..., Any], takes_port: bool, concurrent: bool) -> None:
        if isinstance(method, EndpointProperty):
            raise ValueError(f"{method.method.__qualname__} has two endpoint marks. Keep one.")
        if concurrent and not inspect.iscoroutinefunction(method):
            raise ValueError(f"{method.__qualname__} must be `async def` to be concurrent.")
        self.method = method
        self.takes_port = takes_port
        self.concurrent = concurrent

    def __get__(self, instance: object, owner: type | None = None) -> "Endpoint[P, R]":
        # A mesh has its actor's type, so this is what type checkers must see on it.
        return self if instance is None else self.method.__get__(instance)  # type: ignore[return-value]


class _Mark(Protocol):
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Awaitable[R]], /
    ) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> EndpointProperty[P, R]: ...


class _PortMark(Protocol):
    def __call__(
        self, method: Callable[Concatenate[Any, Port[R], P], Any], /
    ) -> EndpointProperty[P, R]: ...


class _Decorator:
    def __init__(self, *, concurrent: bool) -> None:
        self._concurrent = concurrent

    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Awaitable[R]], /
    ) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(
        self, /, *, explicit_response_port: Literal[True], instrument: bool = True
    ) -> _PortMark: ...
    @overload
    def __call__(
        self, /, *, explicit_response_port: Literal[False] = False, instrument: bool = True
    ) -> _Mark: ...
    def __call__(
        self,
        method: Any = None,
        /,
        *,
        explicit_response_port: bool = False,
        instrument: bool = True,  # Monarch's switch for tracing; there is none here
        propagate: object = None,
    ) -> Any:
        if propagate is not None:
            raise NotImplementedError("`propagate` belongs to Monarch's tensor engine. Remove it.")

        def mark(method: Callable[..., Any]) -> EndpointProperty[..., Any]:
            return EndpointProperty(method, explicit_response_port, self._concurrent)

        return mark if method is None else mark(method)


endpoint = _Decorator(concurrent=False)
"""Lets meshes call a method. With `explicit_response_port`, it gets a Port after `self`."""
concurrent_endpoint = _Decorator(concurrent=True)
"""Like `endpoint`, but the async body runs as a task while later messages are handled."""


def _endpoints(cls: type) -> dict[str, EndpointProperty[..., Any]]:
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return {name: value for name, value in members.items() if isinstance(value, EndpointProperty)}


def is_async(cls: type) -> bool:
    """Raises ValueError if the class mixes the two kinds."""
    methods = {name: marked.method for name, marked in _endpoints(cls).items()}
    if cleanup := getattr(cls, "__cleanup__", None):
        methods["__cleanup__"] = cleanup
    awaited = [name for name, method in methods.items() if inspect.iscoroutinefunction(method)]
    if awaited and (plain := [name for name in methods if name not in awaited]):
        raise ValueError(
            f"{cls.__name__} mixes sync and async: {plain[0]} is `def`, and {awaited[0]} is "
            "`async def`. Make all endpoints, and __cleanup__, one kind."
        )
    return bool(awaited)


class Method:
    """What a caller knows of a method."""

    def __init__(self, title: str, function: Any, takes_port: bool | None) -> None:
        self.title = title
        self.takes_port = takes_port
        """None if it is no endpoint."""
        # Annotations and defaults are left out, as the caller might be unable to import them.
        self._parameters = [
            (parameter.name, parameter.kind, parameter.default is not parameter.empty)
            for parameter in inspect.signature(function, follow_wrapped=False).parameters.values()
        ]
        self._accepted: set[tuple[object, ...]] = set()

    def check(self, count: int, kwargs: dict[str, Any]) -> None:
        """Raises TypeError unless `count` positional arguments and these keywords fit."""
        pattern = (count, *kwargs)
        if pattern in self._accepted:
            return
        signature = inspect.Signature(
            [
                inspect.Parameter(name, kind, default=None if optional else inspect.Parameter.empty)
                for name, kind, optional in self._parameters
            ]
        )
        try:
            signature.bind(*range(count), **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.title}(): {error}") from None
        if len(self._accepted) < 64:
            self._accepted.add(pattern)


def describe_methods(cls: type) -> bytes:
    """References carry this and not the class, whose arrival would overwrite the one in use."""
    methods = {
        name: Method(f"{cls.__name__}.{name}", function, None)
        for name, function in inspect.getmembers_static(cls, inspect.isfunction)
        if not name.startswith("__")
    }
    for name, marked in _endpoints(cls).items():
        methods[name] = Method(f"{cls.__name__}.{name}", marked.method, marked.takes_port)
    return pickle.dumps(methods)


@lru_cache(256)
def read_methods(description: bytes) -> dict[str, Method]:
    methods: dict[str, Method] = pickle.loads(description)
    return methods
