"""A memory snapshot is staged into this process's own store, and read back."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm.actor import IntRanges, current_runtime, run_on_host
from monarch_slurm.checkpoint import snapshot_store, snapshots, storage
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.saver import Saver
from monarch_slurm.checkpoint.snapshot_slots import SnapshotPlan, SnapshotSlots
from monarch_slurm.checkpoint.snapshots import SnapshotReader
from monarch_slurm.checkpoint.staging import Stager
from monarch_slurm.controller.snapshots import newest_whole
from monarch_slurm.rdma import RDMABuffer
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
        return newest_whole({host: snapshot_store.STORE.take_inventory(1)})

    yield take
    snapshot_store.STORE.clear()


def test_a_snapshot_is_restored_at_another_layout(take_snapshot):
    snapshot, restored = take_snapshot(slice(0, 3), slice(3, 4)), torch.zeros(4, 3)
    storage.load({PATH: restored}, SnapshotReader(snapshot))
    assert torch.equal(restored, WEIGHTS)


def test_a_buffer_is_fetched_only_if_it_is_on_another_node(take_snapshot, monkeypatch):
    snapshot, fetched, real = take_snapshot(slice(0, 3), slice(3, 4)), [], RDMABuffer.read_into
    monkeypatch.setattr(
        RDMABuffer, "read_into", lambda self, to: fetched.append(len(to)) or real(self, to)
    )
    storage.load({PATH: torch.zeros(4, 3)}, SnapshotReader(snapshot))
    assert not fetched
    handles = snapshot_store.STORE.find_shard
    [host] = snapshot.holders[0]
    monkeypatch.setattr(snapshots, "_FETCH_BYTES", 20)
    monkeypatch.setattr(snapshots, "current_runtime", lambda: SimpleNamespace(host=host + 1))
    monkeypatch.setattr(
        snapshots, "run_on_host", lambda _, __, *asked: run_on_host(host, handles, *asked)
    )
    storage.load({PATH: (restored := torch.zeros(4, 3))}, SnapshotReader(snapshot))
    assert torch.equal(restored, WEIGHTS)
    assert fetched == [20, 16, 12]


def test_a_snapshot_with_a_gap_is_refused(take_snapshot):
    reader = SnapshotReader(take_snapshot(slice(0, 2), slice(3, 4)))
    with pytest.raises(ValueError, match=r"model\.w lacks 3 of"):
        storage.load({PATH: torch.zeros(4, 3)}, reader)


@given(st.integers(1, 40), st.data())
def test_a_replica_beyond_those_that_save_reads_its_own_buffer(replicas, data):
    """Each rank is on a host of its own, which has its number."""
    layout, savers = ParallelDims(replicas, 2), min(replicas, MAX_SAVERS)
    first = snapshot_store.ShardSnapshot(None, layout, Position(), b"", savers)
    snapshot = snapshot_store.Snapshot(first, 1, [IntRanges(range(layout.workers))], b"")
    rank = data.draw(st.integers(0, layout.workers - 1))
    assert snapshot.nearest_copy(rank % (2 * savers), host=rank) == (rank, rank)
    assert snapshot.nearest_copy(1, host=layout.workers) == (1, 1)
