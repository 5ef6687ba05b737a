"""Finds this rank's shard of each tensor, and copies the shards into one flat host buffer."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch.distributed.tensor import DTensor

from monarch_slurm import compat
from monarch_slurm.checkpoint.dcp_metadata import dtype_name
from monarch_slurm.checkpoint.index import Extent, StoredChunk
from monarch_slurm.checkpoint.pinning import HostBuffer

StatePath: TypeAlias = tuple[str, ...]
"""The keys that lead to a tensor in the nested state dict."""
Tensors: TypeAlias = dict[StatePath, torch.Tensor]

_ALIGNMENT = 64
_HEADROOM = 2**20


@dataclass(frozen=True)
class Chunk:
    """The part of a tensor that one rank holds."""

    path: StatePath
    dtype: torch.dtype
    full_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    shape: tuple[int, ...]

    def stored_at(self, extent: Extent) -> StoredChunk:
        dtype = dtype_name(self.dtype)
        return StoredChunk(self.path, dtype, self.full_shape, self.offsets, self.shape, extent)


class Stager:
    """Lays a rank's live tensors out in a flat buffer, and copies them there on request.

    The tensors must keep their storage, unless `follow` is told of the new ones.
    """

    def __init__(self, state: Mapping[StatePath, torch.Tensor]) -> None:
        self._state = state
        self.chunks, self._live = _local_chunks(state)
        padded = [-(-live.nbytes // _ALIGNMENT) * _ALIGNMENT for live in self._live]
        self.starts = [0, *itertools.accumulate(padded)]
        self.size = max(self.starts.pop(), 1)
        self._views: dict[HostBuffer, list[torch.Tensor]] = {}

    def own_buffer(self) -> HostBuffer:
        """Allocate a buffer for a worker that keeps no snapshots."""
        return HostBuffer.map(self.size)

    def views_of(self, buffer: HostBuffer) -> list[torch.Tensor]:
        """View the buffer as tensors with separate storages, as torch.save writes a whole one."""
        if buffer not in self._views:
            self._views[buffer] = [
                torch.frombuffer(buffer, dtype=live.dtype, count=live.numel(), offset=at).view(
                    live.shape
                )
                for live, at in zip(self._live, self.starts, strict=True)
            ]
        return self._views[buffer]

    def follow(self, state: Mapping[StatePath, torch.Tensor]) -> bool:
        """Copy these tensors from now on. Returns False if they need a different layout."""
        if state is self._state:
            return True
        chunks, live = _local_chunks(state)
        if fits := chunks == self.chunks:
            self._state, self._live = state, live
        return fits

    def copy_to(self, views: list[torch.Tensor], stream: torch.cuda.Stream | None) -> None:
        """Copy the tensors into `views`, and wait. On a GPU, the copy runs on `stream`."""
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            if views:
                compat.foreach_copy_(views, self._live)


def with_headroom(size: int) -> int:
    """The size of a new buffer for a state that has outgrown its last, and may grow a bit more."""
    return (size // _HEADROOM + 2) * _HEADROOM


def _local_chunks(
    state: Mapping[StatePath, torch.Tensor],
) -> tuple[list[Chunk], list[torch.Tensor]]:
    held = []
    for path, tensor in state.items():
        local, offsets = local_shard(tensor)
        if local.numel():
            chunk = Chunk(path, local.dtype, (*tensor.shape,), offsets, (*local.shape,))
            held.append((chunk, local))
    # With the whole tensors last, the shards lie at the same places in most ranks' buffers.
    held.sort(key=lambda pair: pair[0].shape == pair[0].full_shape)
    return [chunk for chunk, _ in held], [local for _, local in held]


def local_shard(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """This rank's part of a tensor, and the offsets at which it starts in the whole."""
    if not isinstance(tensor, DTensor):
        return tensor.detach(), (0,) * tensor.dim()
    local, mesh = compat.local_tensor(tensor).detach(), tensor.device_mesh
    offsets, shape = shard_at(tensor, mesh.get_coordinate() or ())
    if local.numel() and local.shape != shape:
        raise ValueError(
            f"A shard of shape {list(local.shape)} does not fit a tensor of shape "
            f"{list(tensor.shape)} that is placed as {tensor.placements} on {mesh}."
        )
    return local, offsets


def shard_at(tensor: DTensor, coordinate: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offsets and the shape of the part that lies at this coordinate of the tensor's mesh."""
    # torch computes wrong offsets for uneven rows split by both tensor parallelism and FSDP.
    offsets, shape = [0] * tensor.dim(), list(tensor.shape)
    splits = zip(tensor.placements, tensor.device_mesh.shape, coordinate, strict=True)
    for placement, parts, index in sorted(splits, key=lambda s: compat.is_strided_shard(s[0])):
        if (dimension := compat.shard_dimension(placement)) is not None:
            length = shape[dimension]
            first, end = (min(place * -(-length // parts), length) for place in (index, index + 1))
            offsets[dimension] += first
            shape[dimension] = end - first
    return tuple(offsets), tuple(shape)


def is_saved_by(rank: int, tensor: torch.Tensor) -> bool:
    """Whether `rank` saves this tensor's shard, as the first of the ranks that hold it."""
    if not isinstance(tensor, DTensor):
        return rank == 0
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
    return not any(placement.is_replicate() and index for placement, index in places)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's data as a flat tensor of bytes."""
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def checksum(tensor: torch.Tensor) -> torch.Tensor:
    """Sum the tensor's 32-bit words on its device. Any single flipped bit changes the sum."""
    if tensor.element_size() % 4 or not tensor.numel():
        return bytes_of(tensor).sum(dtype=torch.int32)
    return tensor.detach().reshape(-1).view(torch.int32).sum(dtype=torch.int32)
