"""Which snapshot is whole, given what the hosts hold."""

import pickle

from monarch_slurm.checkpoint import snapshot_store
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.controller.snapshots import newest_whole
from monarch_slurm.recipe.parallel_dims import ParallelDims


def stock_of(nodes, steps):
    """Each node holds its own 8 ranks and those of the node before."""
    layout = ParallelDims(nodes, 8)
    firsts = [
        snapshot_store.ShardSnapshot(
            snapshot_store.SlotId(1, s % 2, 0, 1), layout, Position(step=s), b""
        )
        for s in steps
    ]
    return {
        node + 1: snapshot_store.HostInventory(
            {
                first.key: [[8 * n, 8 * n + 8] for n in (node, (node - 1) % nodes)]
                for first in firsts
            },
            firsts if node < 2 else [],
            0,
        )
        for node in range(nodes)
    }


def test_a_snapshot_is_whole_without_one_node_and_small_among_a_thousand():
    stock = stock_of(1024, [4, 5])
    del stock[700]
    snapshot = newest_whole(stock)
    assert snapshot.first.position.step == 5
    assert {*snapshot.holders_of(8 * 699 + 3)} == {701}
    assert {*snapshot.holders_of(8191)} == {1, 1024}
    assert len(pickle.dumps(snapshot)) < 1000
    del stock[701].ranks[snapshot.first.key]
    assert newest_whole(stock).first.position.step == 4
    del stock[701]
    assert newest_whole(stock) is None
