"""The index of a saved state, which says where each chunk of each tensor lies.

Most ranks lay their files out alike, and hold chunks at regular distances. The index records each
such pattern once, so its size and the time to read it do not depend on the number of ranks.
Checkpoints and memory snapshots both use it. Agents import this module, so it imports no torch.
"""

import json
import operator
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]


class Extent(NamedTuple):
    """Where a chunk lies in a rank's file or buffer."""

    data_start: int
    """The first byte of its values. It is unknown, and 0, in a checkpoint of format 1."""
    record_start: int = 0
    record_length: int = 0
    """In a file, the values are part of a record that `torch.load` can read."""


class StoredChunk(NamedTuple):
    """The part of a tensor that one rank has stored."""

    path: tuple[str, ...]
    dtype: str
    full_shape: Shape
    offsets: Shape
    shape: Shape
    extent: Extent


class Section(NamedTuple):
    """Describes some of one rank's chunks, in a form that is quick to merge with other ranks'."""

    rank: int
    table: bytes
    """Each chunk's tensor, its extent, and its number in `boxes`. Many ranks have equal tables."""
    boxes: list[tuple[Shape, Shape]]
    """The distinct offsets and shapes of the chunks."""


class Location(NamedTuple):
    """A chunk of a tensor, and the rank that stored it."""

    rank: int
    extent: Extent
    offsets: Shape
    shape: Shape


class Series(NamedTuple):
    """Chunks of one shape, whose ranks and offsets advance by the same steps."""

    length: int
    rank: int
    rank_step: int
    offsets: Shape
    offset_steps: Shape
    shape: Shape

    def at(self, number: int) -> tuple[int, Shape]:
        """The rank and the offsets of one of the chunks."""
        pairs = zip(self.offsets, self.offset_steps, strict=True)
        return self.rank + number * self.rank_step, tuple(at + number * step for at, step in pairs)

    def overlapping(self, offsets: Sequence[int], shape: Sequence[int]) -> range:
        """The numbers of the chunks that overlap this part of the tensor."""
        first, end = 0, self.length
        sides = zip(self.offsets, self.offset_steps, self.shape, offsets, shape, strict=True)
        for at, step, size, wanted, wanted_size in sides:
            if step:
                first = max(first, (wanted - at - size) // step + 1)
                end = min(end, (wanted + wanted_size - at - 1) // step + 1)
            elif not (at < wanted + wanted_size and wanted < at + size):
                return range(0)
        return range(first, end)


class SavedTensor(NamedTuple):
    """A tensor of a saved state."""

    path: tuple[str, ...]
    dtype: str
    """The name of its dtype in the module `torch`."""
    shape: Shape
    parts: list[tuple[tuple[Series, ...], Extent]]
    """Its chunks, grouped by the extent that each has in its own rank's file or buffer."""

    def locate(self, offsets: Sequence[int], shape: Sequence[int]) -> Iterator[Location]:
        """Find the chunks that overlap this part of the tensor."""
        for pattern, extent in self.parts:
            for series in pattern:
                for number in series.overlapping(offsets, shape):
                    rank, start = series.at(number)
                    yield Location(rank, extent, start, series.shape)


@dataclass(frozen=True)
class IndexedCheckpoint:
    """A checkpoint's folder with its index, which the controller reads once for all ranks."""

    directory: Path
    index: bytes
    has_block_checksums: bool
    """False for format 1, whose files can only be verified whole, and must be before a restore."""


def describe(rank: int, chunks: Sequence[StoredChunk]) -> list[Section]:
    """Describe a rank's chunks. Whole tensors differ between ranks, and get their own section."""
    sections = []
    for is_whole in (False, True):
        boxes: dict[tuple[Shape, Shape, Shape], int] = {}
        rows = [
            (path, dtype, full, boxes.setdefault((full, offsets, shape), len(boxes)), extent)
            for path, dtype, full, offsets, shape, extent in chunks
            if (shape == full) == is_whole
        ]
        if rows:
            sections.append(Section(rank, _encode(rows), [box[1:] for box in boxes]))
    return sections


def merge(sections: Iterable[Section]) -> bytes:
    """Build the index from the sections of all ranks that have stored a part of the state."""
    alike: dict[bytes, list[Section]] = defaultdict(list)
    for section in sections:
        alike[section.table].append(section)
    patterns: dict[tuple[Series, ...], int] = {}
    tensors: dict[str, tuple[Any, ...]] = {}
    for table, group in alike.items():
        numbers = [
            patterns.setdefault(_as_series((s.rank, *s.boxes[box]) for s in group), len(patterns))
            for box in range(len(group[0].boxes))
        ]
        for path, dtype, shape, box, extent in _decode(table):
            parts = tensors.setdefault(".".join(path), (path, dtype, shape, []))[-1]
            parts.append((numbers[box], extent))
    return _encode({"patterns": [*patterns], "tensors": [*tensors.values()]})


def parse(index: bytes) -> dict[str, SavedTensor]:
    """The tensors of an index, by their dotted keys."""
    content = _decode(index)
    patterns = [
        tuple(Series(n, rank, step, *map(tuple, shapes)) for n, rank, step, *shapes in pattern)
        for pattern in content["patterns"]
    ]
    return {
        ".".join(path): SavedTensor(
            tuple(path), dtype, tuple(shape), [(patterns[n], Extent(*at)) for n, at in parts]
        )
        for path, dtype, shape, parts in content["tensors"]
    }


def _as_series(chunks: Iterable[tuple[int, Shape, Shape]]) -> tuple[Series, ...]:
    """Cover the chunks, each given as its rank, offsets and shape, with few series."""
    found: list[Series] = []
    last_rank = 0
    last_offsets: Shape = ()
    # In this order, the chunks that FSDP cuts from one tensor-parallel part follow each other.
    for rank, offsets, shape in sorted(chunks, key=lambda chunk: chunk[1][::-1]):
        rank_step, steps = rank - last_rank, tuple(map(operator.sub, offsets, last_offsets))
        last_rank, last_offsets = rank, offsets
        last = found[-1] if found and min(steps, default=0) >= 0 else None
        if (
            last
            and last.shape == shape
            and (last.length == 1 or (last.rank_step, last.offset_steps) == (rank_step, steps))
        ):
            found[-1] = Series(last.length + 1, last.rank, rank_step, last.offsets, steps, shape)
        else:
            found.append(Series(1, rank, 0, offsets, (0,) * len(shape), shape))
    return tuple(found)


def _encode(content: object) -> bytes:
    return zlib.compress(json.dumps(content, separators=(",", ":")).encode(), 3)


def _decode(encoded: bytes) -> Any:
    return json.loads(zlib.decompress(encoded))
