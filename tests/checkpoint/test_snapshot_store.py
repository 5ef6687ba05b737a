"""The agent's store of snapshots: which buffers it keeps from one generation to the next."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.snapshot_store import (
    STORE,
    Batcher,
    ShardSnapshot,
    SlotId,
    SnapshotStore,
    cgroup_rooms,
)
from monarch_slurm.recipe.parallel_dims import ParallelDims


@pytest.fixture
def store():
    """Holds step 5 of generation 1, for two ranks, in slot 0."""
    made = SnapshotStore()
    for rank in (0, 1):
        made.open_slot(slot := SlotId(1, 0, rank, size=64))
        made.seal(ShardSnapshot(slot, ParallelDims(1, 2), Position(step=5), b""), [], buddy=None)
    yield made
    made.clear()


@pytest.mark.parametrize(("size", "ranks_left"), [(64, {(5, 1, 0, 0): [[1, 2]]}), (128, {})])
def test_older_buffers_are_freed_unless_the_new_ranks_can_take_them_over(store, size, ranks_left):
    assert store.take_inventory(2).ranks == {(5, 1, 0, 0): [[0, 2]]}
    store.open_slot(SlotId(2, 0, 0, size))
    assert store.take_inventory(2).ranks == ranks_left


def test_a_generation_that_has_ended_cannot_overwrite_a_snapshot(store):
    store.take_inventory(2)
    with pytest.raises(RuntimeError, match="has ended"):
        store.open_slot(SlotId(1, 0, 0, 64))


def test_a_method_that_is_sent_to_an_agent_runs_on_the_receivers_store():
    assert pickle.loads(pickle.dumps(STORE.keep_only)).__self__ is STORE


def test_a_nodes_workers_share_a_message_and_none_waits_for_ever_for_the_others():
    batcher, sent = Batcher(), []
    with ThreadPoolExecutor(8) as threads:
        [*threads.map(lambda rank: batcher.join("a", rank, 8, sent.append), range(8))]
    assert sorted(rank for ranks in sent for rank in ranks) == [*range(8)]
    assert len(sent) < 8
    with pytest.raises(ZeroDivisionError):
        batcher.join("a", 0, 8, lambda _: 1 / 0)


def test_the_tightest_cgroup_counts(tmp_path):
    for path, limit in (("job", "1000"), ("job/step", "max")):
        (tmp_path / path).mkdir()
        (tmp_path / path / "memory.max").write_text(limit)
        (tmp_path / path / "memory.stat").write_text("anon 300\nfile 650\nshmem 50\n")
    assert cgroup_rooms(tmp_path, "0::/job/step\n") == [650]
