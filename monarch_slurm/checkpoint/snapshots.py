"""A worker's side of memory snapshots: where it stages its state, and how it reads one back."""

import math
import mmap
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from monarch_slurm.actor import Future, runtime
from monarch_slurm.actor.calls import run_in
from monarch_slurm.actor.messages import RELAY_PROC
from monarch_slurm.checkpoint import vault
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.staging import Chunk, Stage, StatePath, locate
from monarch_slurm.recipe.layout import Layout

_GAP_BYTES = 1024 * 1024
_FETCH_BYTES = 256 * 1024 * 1024


@dataclass(frozen=True)
class SnapshotPlan:
    generation: int
    first_slot: int
    hosts: Sequence[int]
    """Each copies its snapshots to the next."""


class Slots:
    """Gets a rank's staging buffers from its agent."""

    def __init__(self, plan: SnapshotPlan, rank: int, layout: Layout, stage: Stage) -> None:
        host = runtime.current().host
        buddy = plan.hosts[(plan.hosts.index(host) + 1) % len(plan.hosts)]
        self._buddy = None if buddy == host else buddy
        self.has_buddy = buddy != host
        self._agent = [(host, RELAY_PROC)]
        self._labels = [vault.Label(plan.generation, slot, rank, stage.size) for slot in (0, 1)]
        self._slot = 1 - plan.first_slot
        self._layout = layout
        self._stage = stage
        self._index = b""
        self._buffers: dict[int, mmap.mmap] = {}

    def next_buffer(self) -> mmap.mmap:
        self._slot = slot = 1 - self._slot
        [path] = run_in(self._agent, vault.open_slot, self._labels[slot]).get()
        if slot not in self._buffers:
            with open(path, "r+b") as file:
                flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
                self._buffers[slot] = mmap.mmap(file.fileno(), 0, flags)
        return self._buffers[slot]

    def seal(self, position: Position, reports: bytes) -> Future[list[None]]:
        stage = self._stage
        self._index = self._index or pickle.dumps([*zip(stage.chunks, stage.starts, strict=True)])
        piece = vault.Piece(self._labels[self._slot], self._layout, position, reports)
        return run_in(self._agent, vault.seal, piece, self._index, self._buddy)


def load(
    state: Mapping[StatePath, torch.Tensor],
    snapshot: vault.Snapshot,
    layout: Layout,
    rank: int,
    savers: int,
) -> None:
    """Fill this rank's tensors, at any layout. Each run of `savers` replicas has a whole copy."""
    live = {path: locate(tensor) for path, tensor in state.items()}
    missing = sum(local.numel() for local, _ in live.values())
    host, key = runtime.current().host, snapshot.first.key
    asked = []
    for source in source_ranks(snapshot.first.layout, layout, rank, savers):
        holder = host if host in (holders := snapshot.holders_of(source)) else holders[0]
        asked.append((holder, run_in([(host, RELAY_PROC)], vault.holding_of, holder, key, source)))
    for holder, answer in asked:
        [holding] = answer.get()
        wanted = [
            (chunk, start)
            for chunk, start in pickle.loads(holding.index)
            if chunk.path in live and _overlap(chunk, *live[chunk.path]) is not None
        ]
        for chunk, saved in _read(holding, wanted, is_here=holder == host):
            local, offsets = live[chunk.path]
            ours, theirs = _overlap(chunk, local, offsets) or ((), ())
            missing -= local[ours].copy_(saved[theirs]).numel()
    if missing:
        raise RuntimeError(f"The snapshot lacks {missing} of this rank's values.")


def source_ranks(saved: Layout, layout: Layout, rank: int, savers: int) -> list[int]:
    """Those whose pieces may hold some of this rank's state, from the copy nearest to it."""
    places: Sequence[int] = range(saved.per_replica)
    if (saved.shard, saved.tensor) == (layout.shard, layout.tensor):
        # What a replica or a tensor group holds in common is with its first rank.
        place = rank % layout.per_replica
        places = sorted({0, place - place % layout.tensor, place})
    first = rank // layout.per_replica % saved.replicate // savers * savers
    replicas = [n if n < saved.replicate else n - savers for n in range(first, first + savers)]
    return [replica * saved.per_replica + place for replica in replicas for place in places]


def _overlap(
    chunk: Chunk, local: torch.Tensor, offsets: tuple[int, ...]
) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    ours, theirs = [], []
    for at, size, saved_at, saved_size in zip(
        offsets, local.shape, chunk.offsets, chunk.shape, strict=True
    ):
        first, end = max(at, saved_at), min(at + size, saved_at + saved_size)
        if first >= end:
            return None
        ours.append(slice(first - at, end - at))
        theirs.append(slice(first - saved_at, end - saved_at))
    return tuple(ours), tuple(theirs)


def _read(
    holding: vault.Holding, wanted: list[tuple[Chunk, int]], *, is_here: bool
) -> Iterator[tuple[Chunk, torch.Tensor]]:
    for batch in _batches(wanted):
        first, end = batch[0][1], _end(*batch[-1])
        if is_here:
            descriptor = os.open(holding.path, os.O_RDONLY)
            memory = memoryview(mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE))[first:end]
            os.close(descriptor)
        else:
            memory = memoryview(bytearray(end - first))
            holding.handle._part(first, end - first).read_into(memory).get()
        for chunk, start in batch:
            flat = torch.frombuffer(
                memory, dtype=chunk.dtype, count=math.prod(chunk.shape), offset=start - first
            )
            yield chunk, flat.view(chunk.shape)


def _end(chunk: Chunk, start: int) -> int:
    return start + math.prod(chunk.shape) * chunk.dtype.itemsize


def _batches(wanted: list[tuple[Chunk, int]]) -> Iterator[list[tuple[Chunk, int]]]:
    """Chunks that lie close together are fetched together."""
    batch: list[tuple[Chunk, int]] = []
    for chunk, start in wanted:
        if batch and (start - _end(*batch[-1]) > _GAP_BYTES or start - batch[0][1] > _FETCH_BYTES):
            yield batch
            batch = []
        batch.append((chunk, start))
    if batch:
        yield batch
