"""The shapes of meshes: named dimensions, points in them, and slicing and reshaping."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, Self, TypeAlias, TypeVar

T = TypeVar("T")

Index: TypeAlias = int | slice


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
    """A position in an extent: the index along each dimension, and the flat `rank`."""

    def __init__(self, rank: int, extent: Extent) -> None:
        if not 0 <= rank < extent.nelements:
            raise ValueError(f"Rank {rank} is outside the extent {extent}.")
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


class Window(NamedTuple):
    """The offset and strides of a view within the whole mesh, as for a tensor."""

    offset: int
    strides: tuple[int, ...]


def _row_major(sizes: Sequence[int], unit: int = 1) -> tuple[int, ...]:
    return tuple(unit * math.prod(sizes[position + 1 :]) for position in range(len(sizes)))


class Mesh(Generic[T]):
    """The base of host, proc, actor and value meshes: members on an extent, in rank order."""

    def __init__(self, extent: Extent, whole: Sequence[T], window: Window | None = None) -> None:
        self.extent = extent
        self._whole = whole
        self._window = window or Window(0, _row_major(extent.sizes))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.extent, self._whole, self._window)

    @property
    def _labels(self) -> list[str]:
        return self.extent.labels

    @property
    def _members(self) -> list[T]:
        if len(self) == len(self._whole) and self._window == (0, _row_major(self.extent.sizes)):
            return list(self._whole)
        indices = [self._window.offset]
        for _, size, stride in self._dimensions():
            indices = [start + step * stride for start in indices for step in range(size)]
        return [self._whole[index] for index in indices]

    def _member(self, rank: int) -> T:
        if not 0 <= rank < len(self):
            raise IndexError(f"Rank {rank} is outside a mesh of {len(self)}.")
        index, strides = self._window
        for size, stride in zip(reversed(self.extent.sizes), reversed(strides), strict=True):
            rank, step = divmod(rank, size)
            index += step * stride
        return self._whole[index]

    def _dimensions(self) -> Iterator[tuple[str, int, int]]:
        return zip(self.extent.labels, self.extent.sizes, self._window.strides, strict=True)

    def _view(self, offset: int, dimensions: Sequence[tuple[str, int, int]]) -> Self:
        labels, sizes, strides = zip(*dimensions, strict=True) if dimensions else ((), (), ())
        return type(self)(Extent(labels, sizes), self._whole, Window(offset, strides))

    def _require_labels(
        self, action: str, labels: Iterable[str], error: type[Exception] = ValueError
    ) -> None:
        if unknown := sorted(set(labels) - set(self.extent)):
            raise error(f"Cannot {action} {unknown}; the dimensions are {self.extent.labels}.")

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.extent)

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """Returns the size of one dimension, the product of several, or the number of members."""
        labels = self.extent.labels if dim is None else [dim] if isinstance(dim, str) else dim
        return math.prod(self.extent[label] for label in labels)

    def __len__(self) -> int:
        return self.extent.nelements

    def slice(self, /, **dims: Index) -> Self:
        """Selects members. An index removes its dimension, and a Python slice keeps it."""
        self._require_labels("slice by", dims, TypeError)
        offset, kept = self._window.offset, []
        for label, size, stride in self._dimensions():
            choice = dims.get(label, slice(None))
            if isinstance(choice, slice):
                indices = range(size)[choice]
                kept.append((label, len(indices), stride * indices.step))
            else:
                indices = range(choice, choice + 1) if 0 <= choice < size else range(0)
            if not indices:
                raise IndexError(f"{label}={choice} is outside a dimension of size {size}.")
            offset += indices.start * stride
        return self._view(offset, kept)

    def split(self, /, **plan: Sequence[str] | int) -> Self:
        """Turns one dimension into several, as in `split(gpus=("dp", "tp"), tp=2)`."""
        given = {name: size for name, size in plan.items() if isinstance(size, int)}
        splits = {label: names for label, names in plan.items() if not isinstance(names, int)}
        self._require_labels("split", splits)
        if unused := given.keys() - {name for names in splits.values() for name in names}:
            raise ValueError(f"{sorted(unused)} have sizes, but are part of no split.")
        dimensions: list[tuple[str, int, int]] = []
        for label, size, stride in self._dimensions():
            if label not in splits:
                dimensions.append((label, size, stride))
                continue
            names = splits[label]
            known = [given[name] for name in names if name in given]
            if len(known) < len(names) - 1:
                raise ValueError(f"Splitting {label} needs the sizes of all but one of {names}.")
            sizes = [given.get(name, size // max(math.prod(known), 1)) for name in names]
            if math.prod(sizes) != size or min(sizes, default=0) < 1:
                raise ValueError(f"{label} has size {size}, which does not divide by {known}.")
            dimensions += zip(names, sizes, _row_major(sizes, stride), strict=True)
        return self._view(self._window.offset, dimensions)

    def rename(self, /, **names: str) -> Self:
        self._require_labels("rename", names)
        renamed = [(names.get(old, old), size, stride) for old, size, stride in self._dimensions()]
        return self._view(self._window.offset, renamed)

    def flatten(self, name: str) -> Self:
        """Replaces all dimensions with one."""
        spread = [(size, stride) for _, size, stride in self._dimensions() if size > 1]
        if tuple(stride for _, stride in spread) != _row_major([n for n, _ in spread]):
            raise ValueError("A slice that is not contiguous cannot be flattened. Flatten first.")
        return self._view(self._window.offset, [(name, len(self), 1)])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extent})"


class ValueMesh(Mesh[T]):
    """One value for each rank. Iterating yields (point, value) pairs."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueMesh, (self.extent, self._members)

    def item(self, /, **coordinates: int) -> T:
        if coordinates.keys() != self.extent.keys():
            raise KeyError(f"item() needs an index for each of {self.extent.labels}, and no other.")
        return self.slice(**coordinates).get(0)

    def get(self, rank: int) -> T:
        return self._member(rank)

    def values(self) -> list[T]:
        return self._members

    def items(self) -> list[tuple[Point, T]]:
        return [(Point(rank, self.extent), value) for rank, value in enumerate(self._members)]

    def __iter__(self) -> Iterator[tuple[Point, T]]:
        return iter(self.items())

    def __repr__(self) -> str:
        return f"ValueMesh({self.extent}, {self._members})"


def describe_ranks(ranks: Iterable[int]) -> str:
    """Formats ranks as in `0-3,7`."""
    spans = IntRanges(sorted(ranks)).spans
    return ",".join(str(low) if end == low + 1 else f"{low}-{end - 1}" for low, end in spans)


class IntRanges(Sequence[int]):
    """A list of integers that pickles compactly when most of them are consecutive.

    Every host is sent the list of all hosts, so a plain list would make that traffic quadratic.
    """

    def __init__(self, numbers: Iterable[int] = ()) -> None:
        self.spans: list[list[int]] = []
        """Each run of consecutive numbers, as its start and its exclusive end."""
        for number in numbers:
            if self.spans and self.spans[-1][1] == number:
                self.spans[-1][1] += 1
            else:
                self.spans.append([number, number + 1])

    def __getstate__(self) -> dict[str, Any]:
        return {"spans": self.spans}

    @cached_property
    def _numbers(self) -> list[int]:
        return [number for span in self.spans for number in range(*span)]

    def __getitem__(self, index: Any) -> Any:
        return self._numbers[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)
