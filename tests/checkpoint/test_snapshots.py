"""A memory snapshot is staged into this process's own store, and read back through DCP."""

import pickle
from dataclasses import replace

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException

from monarch_slurm.actor import IntRanges, current_runtime
from monarch_slurm.checkpoint import snapshot_store, storage
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.saver import Saver, SaveRequest
from monarch_slurm.checkpoint.snapshots import SnapshotPlan, SnapshotReader, SnapshotSlots
from monarch_slurm.checkpoint.staging import Stager
from monarch_slurm.recipe.parallel_dims import ParallelDims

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
            Saver(stage, rank, torch.device("cpu"), slots).snapshot(
                SaveRequest(Position())
            ).result()
        [first] = snapshot_store.STORE.take_inventory(1).firsts
        return snapshot_store.Snapshot(first, layout.workers, [IntRanges([host])])

    yield take
    snapshot_store.STORE.clear()


def test_a_snapshot_is_restored_at_another_layout(take_snapshot):
    snapshot, restored = take_snapshot(slice(0, 3), slice(3, 4)), torch.zeros(4, 3)
    storage.load({PATH: restored}, SnapshotReader(snapshot, ParallelDims(1, 1), 0))
    assert torch.equal(restored, WEIGHTS)


def test_a_snapshot_with_a_gap_is_refused(take_snapshot):
    reader = SnapshotReader(take_snapshot(slice(0, 2), slice(3, 4)), ParallelDims(1, 1), 0)
    with pytest.raises(CheckpointException, match=r"model\.w lacks 3 of"):
        storage.load({PATH: torch.zeros(4, 3)}, reader)


def test_a_method_that_is_sent_to_an_agent_runs_on_the_receivers_store():
    assert (
        pickle.loads(pickle.dumps(snapshot_store.STORE.keep_only)).__self__ is snapshot_store.STORE
    )
