"""Reads a memory snapshot back from the agents that hold it."""

import mmap
from collections.abc import Iterator

import torch

from monarch_slurm.actor import current_runtime, run_on_host
from monarch_slurm.checkpoint.reader import Reader, scatter
from monarch_slurm.checkpoint.snapshot_store import STORE, ShardHandle, Snapshot

_GAP_BYTES = 1024 * 1024
_FETCH_BYTES = 64 * 1024 * 1024


class SnapshotReader(Reader):
    """Reads a memory snapshot, for one rank of any layout.

    Buffers on this node are mapped, and others are fetched over the network.
    """

    name = full_name = "The memory snapshot"

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(snapshot.index)
        self._snapshot, self._host = snapshot, current_runtime().host

    def read_bytes(self, rank: int, targets: list[tuple[int, torch.Tensor]]) -> None:
        holder, source = self._snapshot.nearest_copy(rank, self._host)
        key = self._snapshot.first.key
        shard = run_on_host(self._host, STORE.find_shard, holder, key, source).get()
        if holder != self._host:
            scatter(_fetch(shard, targets), targets)
            return
        # To map all pages at once is much quicker than to fault them in, if most are needed.
        needs_most = 2 * sum(target.numel() for _, target in targets) > shard.shard.slot_id.size
        flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if needs_most else 0)
        with open(shard.path, "r+b") as file:  # torch warns of memory that is read-only
            scatter([(0, memoryview(mmap.mmap(file.fileno(), 0, flags)))], targets)


def _fetch(
    shard: ShardHandle, targets: list[tuple[int, torch.Tensor]]
) -> Iterator[tuple[int, memoryview]]:
    """Fetch spans that cover the targets. Each is valid until the next is asked for."""
    ranges: list[list[int]] = []
    for start, target in targets:
        if not ranges or start - ranges[-1][1] > _GAP_BYTES:
            ranges.append([start, start])
        ranges[-1][1] = max(ranges[-1][1], start + target.numel())
    buffer = memoryview(bytearray(min(max(end - start for start, end in ranges), _FETCH_BYTES)))
    for first, end in ranges:
        for start in range(first, end, _FETCH_BYTES):
            span = buffer[: end - start]
            shard.handle.read_only_slice(start, len(span)).read_into(span).get()
            yield start, span
