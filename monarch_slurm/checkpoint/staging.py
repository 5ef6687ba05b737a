"""One rank's share of the state, copied into a flat host buffer with an index."""

import contextlib
import mmap
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch.distributed.tensor import DTensor

StatePath: TypeAlias = tuple[str, ...]
"""The keys that lead to a tensor in the nested state dict."""

_ALIGNMENT = 64


@dataclass(frozen=True)
class Chunk:
    """The part of a tensor that one rank holds."""

    path: StatePath
    dtype: torch.dtype
    full_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


class Stage:
    """Knows the live tensors, which must keep their storage, and copies them on request."""

    def __init__(self, state: Mapping[StatePath, torch.Tensor]) -> None:
        self.chunks, self._live = _local_chunks(state)
        starts = [0]
        for live in self._live:
            starts.append(starts[-1] + -(-live.nbytes // _ALIGNMENT) * _ALIGNMENT)
        size = max(starts[-1], 1)
        descriptor = os.memfd_create("staged-state")
        os.ftruncate(descriptor, size)
        # Touching the pages now makes the first save as quick as the rest, and a lack of memory
        # shows at the start rather than hours in.
        buffer = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        os.close(descriptor)
        # Each has a storage of its own, since torch.save writes a tensor's whole storage.
        self.copies = [
            torch.frombuffer(buffer, dtype=live.dtype, count=live.numel(), offset=start).view(
                live.shape
            )
            for live, start in zip(self._live, starts, strict=False)
        ]

    def follow(self, state: Mapping[StatePath, torch.Tensor]) -> bool:
        chunks, live = _local_chunks(state)
        if fits := chunks == self.chunks:
            self._live = live
        return fits

    def copy(self, stream: torch.cuda.Stream | None = None) -> None:
        """Return when the copy is whole. On a GPU it runs on `stream`, beside training."""
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            for live, copy in zip(self._live, self.copies, strict=True):
                copy.copy_(live)


def _local_chunks(
    state: Mapping[StatePath, torch.Tensor],
) -> tuple[list[Chunk], list[torch.Tensor]]:
    chunks, live = [], []
    for path, tensor in state.items():
        local, offsets = locate(tensor)
        if local.numel():
            chunks.append(Chunk(path, local.dtype, (*tensor.shape,), offsets, (*local.shape,)))
            live.append(local)
    return chunks, live


def locate(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """This rank's part of a tensor, and where in the whole it starts."""
    tensor = tensor.detach()
    if not isinstance(tensor, DTensor):
        return tensor, (0,) * tensor.dim()
    chunk = tensor.__create_chunk_list__()[0]
    return tensor.to_local(), tuple(chunk.offsets)
