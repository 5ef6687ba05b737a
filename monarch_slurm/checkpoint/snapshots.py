"""Reads a memory snapshot back from the agents that hold it."""

import math
import mmap
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp

from monarch_slurm.actor import current_runtime, run_on_host
from monarch_slurm.checkpoint.snapshot_store import STORE, Snapshot
from monarch_slurm.checkpoint.staging import Chunk, StatePath, local_shard
from monarch_slurm.checkpoint.storage import Reader, build_metadata
from monarch_slurm.recipe.parallel_dims import ParallelDims

_GAP_BYTES = 1024 * 1024
_FETCH_BYTES = 256 * 1024 * 1024


class _Location(NamedTuple):
    """Where a chunk lies in a snapshot: in which rank's buffer, and from which byte on."""

    rank: int
    start: int
    chunk: Chunk

    @property
    def end(self) -> int:
        return self.start + math.prod(self.chunk.shape) * self.chunk.dtype.itemsize


class SnapshotReader(Reader):
    """Reads a memory snapshot from the agents that hold it, for one rank of any layout.

    Buffers on this node are mapped, and others are fetched over the network. To stay small, the
    metadata starts with only the chunks of each replica's first rank, which together give every
    tensor's name and shape. `select` then adds the other chunks that this rank must read.
    """

    name = full_name = "The memory snapshot"

    def __init__(self, snapshot: Snapshot, layout: ParallelDims, rank: int) -> None:
        host, first = current_runtime().host, snapshot.first
        self._ranks_here: set[int] = set()
        asked = {}
        for source in source_ranks(first.layout, layout, rank, first.savers):
            holders = snapshot.holders_of(source)
            if host in holders:
                self._ranks_here.add(source)
            holder = host if host in holders else holders[0]
            asked[source] = run_on_host(host, STORE.find_shard, holder, first.key, source)
        self._handles = {source: answer.get() for source, answer in asked.items()}
        leaders = {source for source in asked if first.layout.rank_in_replica(source) == 0}
        self._other_sources = [source for source in asked if source not in leaders]
        self._leading = [*self._chunks_of(sorted(leaders))]
        self.metadata = build_metadata(self._leading)

    def select(self, state: Mapping[StatePath, torch.Tensor]) -> None:
        shards = {path: local_shard(tensor) for path, tensor in state.items()}
        needed = (
            (chunk, location)
            for chunk, location in self._chunks_of(self._other_sources)
            if chunk.path in shards and _overlaps(chunk, *shards[chunk.path])
        )
        self.metadata = build_metadata([*self._leading, *needed])

    def _chunks_of(self, sources: list[int]) -> Iterator[tuple[Chunk, _Location]]:
        for source in sources:
            for chunk, start in pickle.loads(self._handles[source].index):
                yield chunk, _Location(source, start, chunk)

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        reads: dict[_Location, list[dcp.ReadItem]] = defaultdict(list)
        for item in plan.items:
            reads[self.metadata.storage_data[item.storage_index]].append(item)
        for batch in _batches(sorted(reads)):
            memory = self._fetch(batch[0].rank, batch[0].start, batch[-1].end)
            for location in batch:
                shape, offset = location.chunk.shape, location.start - batch[0].start
                saved = torch.frombuffer(
                    memory, dtype=location.chunk.dtype, count=math.prod(shape), offset=offset
                ).view(shape)
                for item in reads[location]:
                    spans = zip(item.storage_offsets, item.lengths, strict=True)
                    part = saved[tuple(slice(at, at + length) for at, length in spans)]
                    planner.commit_tensor(item, planner.resolve_tensor(item).copy_(part))
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def _fetch(self, rank: int, start: int, end: int) -> memoryview:
        shard = self._handles[rank]
        if rank in self._ranks_here:
            with open(shard.path, "rb") as file:
                return memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE))[start:end]
        memory = memoryview(bytearray(end - start))
        shard.handle.read_only_slice(start, end - start).read_into(memory).get()
        return memory

    # torch requires the methods below, but this reader needs no set-up and no global planning.

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        pass

    def reset(self, checkpoint_id: object = None) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False


def source_ranks(saved: ParallelDims, layout: ParallelDims, rank: int, savers: int) -> list[int]:
    """The ranks of the `saved` layout whose buffers may hold some of this rank's state.

    Each `savers` consecutive replicas hold one whole copy. The copy nearest to the rank is used.
    """
    places: Sequence[int] = range(saved.per_replica)
    if (saved.shard, saved.tensor) == (layout.shard, layout.tensor):
        # What a replica or a tensor-parallel group holds in common is saved by its first rank.
        place = layout.rank_in_replica(rank)
        places = sorted({0, layout.tensor_leader(place), place})
    first = layout.replica_of(rank) % saved.replicate // savers * savers
    replicas = [n if n < saved.replicate else n - savers for n in range(first, first + savers)]
    return [saved.ranks_of(replica)[place] for replica in replicas for place in places]


def _overlaps(chunk: Chunk, local: torch.Tensor, offsets: Sequence[int]) -> bool:
    spans = zip(chunk.offsets, chunk.shape, offsets, local.shape, strict=False)
    return all(a < b + b_length and b < a + a_length for a, a_length, b, b_length in spans)


def _batches(locations: list[_Location]) -> Iterator[list[_Location]]:
    """Group the sorted chunks that lie close together in one buffer, to fetch them together."""
    batch: list[_Location] = []
    for location in locations:
        if batch and (
            location.rank != batch[0].rank
            or location.start - batch[-1].end > _GAP_BYTES
            or location.start - batch[0].start > _FETCH_BYTES
        ):
            yield batch
            batch = []
        batch.append(location)
    if batch:
        yield batch
