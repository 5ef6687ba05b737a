"""Fills a rank's tensors from a saved state, whatever layout saved it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from monarch_slurm.checkpoint import index
from monarch_slurm.checkpoint.dcp_metadata import dtype_of
from monarch_slurm.checkpoint.index import Location
from monarch_slurm.checkpoint.staging import StatePath, local_shard

_SCRATCH_BYTES = 256 * 1024 * 1024


class Read(NamedTuple):
    """Copies the part of a stored chunk that begins at `corner` into `target`."""

    source: Location
    dtype: torch.dtype
    corner: tuple[int, ...]
    target: Tensor

    def part_of(self, chunk: Tensor) -> Tensor:
        sides = zip(self.corner, self.target.shape, strict=True)
        return chunk[tuple(slice(at, at + length) for at, length in sides)]


class ShardPlan(NamedTuple):
    """This rank's shard of a tensor, and the reads that fill it."""

    key: str
    local: Tensor
    reads: list[Read]


class Reader:
    """A saved state: a checkpoint on disk, or a memory snapshot. It calls no collective."""

    name: str
    full_name: str
    """What error messages call it. For a checkpoint, these are its folder's name and path."""

    def __init__(self, encoded_index: bytes) -> None:
        self.tensors = index.parse(encoded_index)
        """The saved tensors, by their dotted keys."""

    def plan(self, state: Mapping[StatePath, Tensor]) -> list[ShardPlan]:
        """Find the reads for each shard of this rank that is not empty."""
        plans = []
        for path, tensor in state.items():
            if not tensor.numel():
                continue
            saved = self.tensors.get(key := ".".join(path))
            if saved is None or saved.shape != tensor.shape:
                raise ValueError(f"The checkpoint has no {key} of shape {list(tensor.shape)}.")
            local, offsets = local_shard(tensor)
            if not local.numel():
                continue
            sources, dtype = saved.locate(offsets, local.shape), dtype_of(saved)
            reads = [_overlap(source, dtype, local, offsets) for source in sources]
            if (missing := local.numel() - sum(read.target.numel() for read in reads)) > 0:
                raise ValueError(f"The saved {key} lacks {missing} of this rank's values.")
            plans.append(ShardPlan(key, local, reads))
        return plans

    @torch.no_grad()
    def fill(self, plans: Iterable[ShardPlan]) -> None:
        """Carry out the reads, in the order in which their chunks are stored."""
        by_rank: dict[int, list[Read]] = defaultdict(list)
        for plan in plans:
            for read in plan.reads:
                by_rank[read.source.rank].append(read)
        for rank, reads in by_rank.items():
            self.read_from(rank, sorted(reads, key=lambda read: read.source.extent))

    def read_from(self, rank: int, reads: list[Read]) -> None:
        """Copy bytes straight into the targets that allow it. Convert the rest on the host."""
        targets: list[tuple[int, Tensor]] = []
        conversions: list[tuple[Tensor, Tensor]] = []
        scratch_bytes = 0
        for read in reads:
            target, shape, size = read.target, read.source.shape, read.dtype.itemsize
            strides = [math.prod(shape[n + 1 :]) for n in range(len(shape))]
            first = sum(at * stride for at, stride in zip(read.corner, strides, strict=True))
            count = 1 + sum((n - 1) * s for n, s in zip(target.shape, strides, strict=True))
            if count != target.numel() or target.dtype != read.dtype or not is_dense(target):
                target = torch.empty(count, dtype=read.dtype, device="cpu")
                conversions.append((read.target, target.as_strided(read.target.shape, strides)))
                scratch_bytes += target.nbytes
            targets.append((read.source.extent.data_start + first * size, flat_bytes(target)))
            if scratch_bytes >= _SCRATCH_BYTES or read is reads[-1]:
                self.read_bytes(rank, sorted(targets, key=lambda pair: pair[0]))
                for converted, scratch in conversions:
                    converted.copy_(scratch)
                targets, conversions, scratch_bytes = [], [], 0

    def read_bytes(self, rank: int, targets: list[tuple[int, Tensor]]) -> None:
        """Fill each tensor of bytes from a rank's file or buffer. They are sorted by start."""
        raise NotImplementedError


def scatter(
    spans: Iterable[tuple[int, memoryview | bytearray]], targets: Sequence[tuple[int, Tensor]]
) -> None:
    """Copy spans of bytes into the targets that they overlap. Both are sorted by their start."""
    waiting: Iterator[tuple[int, Tensor]] = iter(targets)
    upcoming, begun = next(waiting, None), []
    for start, span in spans:
        source, end = torch.frombuffer(span, dtype=torch.uint8), start + len(span)
        while upcoming and upcoming[0] < end:
            begun.append(upcoming)
            upcoming = next(waiting, None)
        for at, target in begun:
            first, last = max(at, start), min(at + target.numel(), end)
            target[first - at : last - at].copy_(source[first - start : last - start])
        begun = [(at, target) for at, target in begun if at + target.numel() > end]
    assert not (upcoming or begun), "The spans do not cover the targets."


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor's memory is simply its values in order, so that bytes can fill it."""
    return type(tensor) is Tensor and tensor.is_contiguous()


def flat_bytes(dense: Tensor) -> Tensor:
    """View a dense tensor as bytes."""
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _overlap(source: Location, dtype: torch.dtype, local: Tensor, offsets: Sequence[int]) -> Read:
    if source.offsets == offsets and source.shape == local.shape:
        return Read(source, dtype, (0,) * local.dim(), local)
    corner, slices = [], []
    for at, size, own, own_size in zip(
        source.offsets, source.shape, offsets, local.shape, strict=True
    ):
        first, end = max(at, own), min(at + size, own + own_size)
        corner.append(first - at)
        slices.append(slice(first - own, end - own))
    return Read(source, dtype, tuple(corner), local[tuple(slices)])
