"""Named dimensions: extents, points in them, and the slicing that all meshes share."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Generic, Self, TypeVar

T = TypeVar("T")


class Extent(Mapping[str, int]):
    """The size of each dimension of a mesh. The last dimension varies fastest."""

    def __init__(self, labels: Iterable[str], sizes: Iterable[int]) -> None:
        self.labels = list(labels)
        self.sizes = list(sizes)
        if len(set(self.labels)) != len(self.labels):
            raise ValueError(f"The dimensions of a mesh need distinct names, not {self.labels}.")

    @property
    def nelements(self) -> int:
        return math.prod(self.sizes)

    def __getitem__(self, label: str) -> int:
        if label not in self.labels:
            raise KeyError(f"No dimension is named {label!r}; there are {self.labels}.")
        return self.sizes[self.labels.index(label)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return repr(dict(self))


class Point(Mapping[str, int]):
    """A place in an extent: the index along each dimension, and the flat `rank`."""

    def __init__(self, rank: int, extent: Extent) -> None:
        self.rank = rank
        self.extent = extent

    def size(self, label: str) -> int:
        return self.extent.sizes[self._position(label)]

    def _position(self, label: str) -> int:
        if label not in self.extent.labels:
            raise ValueError(f"No dimension is named {label!r}; there are {self.extent.labels}.")
        return self.extent.labels.index(label)

    def __getitem__(self, label: str) -> int:
        size, *faster = self.extent.sizes[self._position(label) :]
        return self.rank // math.prod(faster) % size

    def __contains__(self, label: object) -> bool:
        return label in self.extent.labels

    def __iter__(self) -> Iterator[str]:
        return iter(self.extent)

    def __len__(self) -> int:
        return len(self.extent)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{name!r}: {self[name]}/{self.size(name)}" for name in self) + "}"


class Mesh(Generic[T]):
    """Members laid out on an extent, in rank order."""

    def __init__(self, extent: Extent, members: Sequence[T]) -> None:
        self.extent = extent
        self._members = members

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.extent)

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        labels = self.extent.labels if dim is None else [dim] if isinstance(dim, str) else dim
        return math.prod(self.extent[label] for label in labels)

    def __len__(self) -> int:
        return len(self._members)

    def slice(self, **dims: "int | slice") -> Self:
        """An index removes its dimension; a Python slice keeps it."""
        if unknown := dims.keys() - self.extent.keys():
            raise TypeError(f"Cannot slice by {sorted(unknown)}; there are {self.extent.labels}.")
        kept: dict[str, int] = {}
        offsets = []
        stride = len(self)
        for label, size in self.extent.items():
            stride //= size
            choice = dims.get(label, slice(None))
            if isinstance(choice, slice):
                indices = range(size)[choice]
                kept[label] = len(indices)
            else:
                indices = range(choice, choice + 1) if 0 <= choice < size else range(0)
            if not indices:
                raise IndexError(f"{label}={choice} is outside a dimension of size {size}.")
            offsets.append([index * stride for index in indices])
        members = [self._members[sum(parts)] for parts in itertools.product(*offsets)]
        return self._view(Extent(kept, kept.values()), members)

    def _view(self, extent: Extent, members: Sequence[T]) -> Self:
        view = copy.copy(self)
        view.extent, view._members = extent, members
        return view


class ValueMesh(Mesh[T]):
    """One value for each rank. Iterating yields (point, value) pairs."""

    def item(self, **coordinates: int) -> T:
        if coordinates.keys() != self.extent.keys():
            raise KeyError(f"item() needs an index for each of {self.extent.labels}, and no other.")
        return self.slice(**coordinates)._members[0]

    def get(self, rank: int) -> T:
        return self._members[rank]

    def values(self) -> Iterator[T]:
        return iter(self._members)

    def items(self) -> Iterator[tuple[Point, T]]:
        return ((Point(rank, self.extent), value) for rank, value in enumerate(self._members))

    def __iter__(self) -> Iterator[tuple[Point, T]]:
        return self.items()

    def __repr__(self) -> str:
        return f"ValueMesh({self.extent}, {list(self._members)})"
