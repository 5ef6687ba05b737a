"""Actors, and the meshes through which they are called."""

from collections.abc import Sequence
from typing import Any

from monarch_slurm.actor.calls import ProcId
from monarch_slurm.actor.endpoint import Endpoint, EndpointProperty
from monarch_slurm.actor.shape import Extent, Mesh


class Actor:
    """Subclass this, and mark methods with `@endpoint`. An actor handles one message at a time."""


class ActorMesh(Mesh[ProcId]):
    """One actor in each proc of a mesh. Its attributes are the actors' endpoints."""

    def __init__(self, name: str, cls: type, extent: Extent, procs: Sequence[ProcId]) -> None:
        super().__init__(extent, procs)
        self._name = name
        self._class = cls

    def __getattr__(self, name: str) -> Endpoint[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        marked = getattr(self._class, name)
        if not isinstance(marked, EndpointProperty):
            raise RuntimeError(f"{self._class.__name__}.{name} is not marked with @endpoint.")
        return Endpoint(self._name, name, marked, self.extent, self._members)
