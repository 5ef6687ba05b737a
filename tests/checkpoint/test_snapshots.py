"""A memory snapshot is staged into this process's own store, and read back through DCP."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm.actor import IntRanges, current_runtime
from monarch_slurm.checkpoint import snapshot_store, snapshots, storage
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.saver import Saver
from monarch_slurm.checkpoint.snapshot_slots import SnapshotPlan, SnapshotSlots
from monarch_slurm.checkpoint.snapshots import SnapshotReader, source_ranks
from monarch_slurm.checkpoint.staging import Stager
from monarch_slurm.recipe.parallel_dims import MAX_SAVERS, ParallelDims

PATH = ("model", "w")
WEIGHTS = torch.arange(12.0).view(4, 3)


@pytest.fixture
def take_snapshot():
    """Gives a function that snapshots WEIGHTS, of which each rank holds the rows of one slice."""

    def take(*slices):
        host, layout = current_runtime().host, ParallelDims(1, len(slices))
        for rank, rows in enumerate(slices):
            stage = Stager({PATH: WEIGHTS[rows]})
            stage.chunks = [replace(stage.chunks[0], full_shape=(4, 3), offsets=(rows.start, 0))]
            slots = SnapshotSlots(SnapshotPlan(1, 0, [host]), rank, layout, 1, stage)
            Saver(stage, rank, torch.device("cpu"), slots).snapshot(Position(), b"", {}).result()
        [first] = snapshot_store.STORE.take_inventory(1).firsts
        return snapshot_store.Snapshot(first, layout.workers, [IntRanges([host])])

    yield take
    snapshot_store.STORE.clear()


def test_a_snapshot_is_restored_at_another_layout(take_snapshot):
    snapshot, restored = take_snapshot(slice(0, 3), slice(3, 4)), torch.zeros(4, 3)
    storage.load({PATH: restored}, SnapshotReader(snapshot, ParallelDims(1, 1), 0))
    assert torch.equal(restored, WEIGHTS)


def test_the_metadata_does_not_list_the_chunks_of_other_ranks(take_snapshot, monkeypatch):
    snapshot = take_snapshot(*(slice(row, row + 1) for row in range(4)))
    monkeypatch.setattr(snapshots, "local_shard", lambda tensor: (tensor[2:3], (2, 0)))
    reader = SnapshotReader(snapshot, ParallelDims(1, 2), 1)
    reader.select({PATH: WEIGHTS})
    listed = reader.metadata.state_dict_metadata["model.w"].chunks
    assert [chunk.offsets[0] for chunk in listed] == [0, 2]


def test_a_snapshot_with_a_gap_is_refused(take_snapshot):
    reader = SnapshotReader(take_snapshot(slice(0, 2), slice(3, 4)), ParallelDims(1, 1), 0)
    with pytest.raises(ValueError, match=r"model\.w lacks 3 of"):
        storage.load({PATH: torch.zeros(4, 3)}, reader)


@given(st.integers(1, 40), st.integers(1, 40), st.data())
def test_each_rank_restores_every_part_once_from_a_few_replicas(before, after, data):
    saved, layout, savers = ParallelDims(before, 2), ParallelDims(after, 2), min(before, MAX_SAVERS)
    rank = data.draw(st.integers(0, layout.workers - 1))
    replicas = {source // 2 for source in source_ranks(saved, layout, rank, savers)}
    assert max(replicas) < before
    assert sorted(replica % savers for replica in replicas) == [*range(savers)]
