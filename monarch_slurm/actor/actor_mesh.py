"""Actors, and the meshes through which they are called."""

import logging
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar
from weakref import WeakValueDictionary

from monarch_slurm.actor.calls import ping_all
from monarch_slurm.actor.endpoints import Endpoint, NotAnEndpoint, Route, read_methods
from monarch_slurm.actor.future import Future
from monarch_slurm.actor.shape import Extent, Index, Mesh
from monarch_slurm.actor.supervision import STOP_SECONDS, OwnedActors, current_owner
from monarch_slurm.actor.transport.messages import ProcId

_LOGGER = "monarch_slurm.actors"
_MAX_ROUTES = 4096

A = TypeVar("A")

_loggers: WeakValueDictionary[int, logging.Logger] = WeakValueDictionary()


class Actor:
    """Subclass this, and mark methods with `@endpoint`. An actor handles one message at a time.

    It may define `__supervise__(self, failure)` and `__cleanup__(self, exc)`.
    """

    @cached_property
    def logger(self) -> logging.Logger:
        """A logger that writes to stderr, and prefixes each record with the actor's name."""
        shared = logging.getLogger(_LOGGER)
        shared.setLevel(shared.level or logging.INFO)
        logger = logging.Logger(current_owner().name, shared.level)
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[actor=%(name)s] %(levelname)s %(message)s"))
        logger.addHandler(handler)
        _loggers[id(logger)] = logger
        return logger

    if TYPE_CHECKING:  # Type checkers see a mesh as its actor's class, so these are ActorMesh's.

        @property
        def extent(self) -> Extent: ...
        @property
        def sizes(self) -> dict[str, int]: ...
        @property
        def initialized(self) -> Future[None]: ...
        def size(self, dim: str | Sequence[str] | None = None) -> int: ...
        def __len__(self) -> int: ...
        def slice(self, /, **dims: Index) -> Self: ...
        def split(self, /, **plan: Sequence[str] | int) -> Self: ...
        def rename(self, /, **names: str) -> Self: ...
        def flatten(self, name: str) -> Self: ...
        def stop(
            self, reason: str = "stopped by client", *, timeout: float | None = STOP_SECONDS
        ) -> Future[None]: ...


def set_log_level(level: int) -> None:
    """Sets the level of every actor's `logger` in this process, now and for later actors."""
    logging.getLogger(_LOGGER).setLevel(level)
    for reference in _loggers.valuerefs():  # a copy, since other threads may add to it
        if logger := reference():
            logger.setLevel(level)


class ActorGroup(Sequence[ProcId]):
    """All the actors of one call to `spawn`. Every slice of their mesh shares it."""

    def __init__(self, name: str, methods: bytes, procs: Mesh[ProcId]) -> None:
        self.name = name
        self.methods = methods
        self.procs = procs
        self.routes: dict[object, Route] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorGroup, (self.name, self.methods, self.procs)

    def __getitem__(self, rank: Any) -> Any:
        return self.procs._member(rank)

    def __iter__(self) -> Iterator[ProcId]:
        return iter(self.procs._members)

    def __len__(self) -> int:
        return len(self.procs)


class ActorMesh(Mesh[ProcId], Generic[A]):
    """One actor in each proc of a mesh. Its attributes are the actors' endpoints."""

    _whole: ActorGroup
    _owned: OwnedActors | None = None

    @property
    def _route(self) -> Route:
        routes = self._whole.routes
        key = (self._window, *self.extent.items())
        if (route := routes.get(key)) is None:
            if len(routes) >= _MAX_ROUTES:
                routes.clear()
            route = routes[key] = Route(self._whole.name, self.extent, self._members)
        return route

    def __getattr__(self, name: str) -> Endpoint[..., Any]:
        methods = {} if name.startswith("__") else read_methods(self._whole.methods)
        if (method := methods.get(name)) is None:
            endpoints = [known for known in methods if methods[known].takes_port is not None]
            raise AttributeError(
                f"The mesh {self._whole.name} has no endpoint {name!r}; it has {endpoints}."
            )
        if method.takes_port is None:
            return NotAnEndpoint(self._route, name, method)  # type: ignore[return-value]
        found: Endpoint[..., Any] = Endpoint(self._route, name, method, method.takes_port)
        setattr(self, name, found)
        return found

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *read_methods(self._whole.methods)]

    def __repr__(self) -> str:
        return f"ActorMesh({self._whole.name}, {self.extent})"

    @property
    def initialized(self) -> Future[None]:
        """A future that is done when every actor is built and has handled earlier messages."""
        return ping_all(self._route.targets, self._whole.name, None)

    def stop(
        self, reason: str = "stopped by client", *, timeout: float | None = STOP_SECONDS
    ) -> Future[None]:
        """Stops the actors, once they have handled their messages and stopped what they own.

        An actor that finishes no message for `timeout` seconds is interrupted, and its other
        messages are dropped. With None, it may take as long as it needs.
        """
        if timeout is not None and not 0 <= timeout < math.inf:
            raise ValueError(f"timeout must be None, or finite and not negative, not {timeout}.")
        if self._owned is None:
            raise NotImplementedError(
                "A slice or a reference cannot be stopped. Stop the mesh that `spawn` returned."
            )
        return self._owned.stop(None if timeout is None else float(timeout))
