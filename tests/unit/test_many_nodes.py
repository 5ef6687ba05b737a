"""The parts that only a large or an uneven cluster brings out."""

import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm.actor import IntRanges
from monarch_slurm.checkpoint import snapshot_store
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.snapshot_store import Batcher
from monarch_slurm.checkpoint.snapshots import source_ranks
from monarch_slurm.controller.snapshots import newest_whole
from monarch_slurm.errors import SlurmError
from monarch_slurm.recipe.parallel_dims import MAX_SAVERS, ParallelDims
from monarch_slurm.recovery.node_pool import NodePool
from monarch_slurm.recovery.policy import Drain, Limits, PolicyState, Requeue, Restart, decide
from monarch_slurm.rundir import events
from monarch_slurm.slurm.commands import expand_hosts, paths_in

AILING = events.NodeAiling(node=1, host="h", reason="")
SAVED = events.CheckpointCommitted(step=5, path="", seconds=1)
DRAINED = events.Drained(step=5)
FAULT = events.Failed(cause="gpu_fault", step=0, detail="", node=1)


def play(*history, requeues=3, **limits):
    limits, taken = Limits(3, requeues, **limits), []
    started = events.JobStarted(host="h", pid=1, process_started=0, nodes=2 + limits.spare_nodes)
    run = PolicyState()
    for event in (started, *history):
        run, action = decide(run, event, limits)
        taken += [action] if action else []
    return taken, run.node_pool.members


def test_work_leaves_an_ailing_node_after_a_save_by_the_lowest_rung_there_is():
    story = (AILING, SAVED, DRAINED)
    assert play(*story, spare_nodes=1) == ([Drain(), Restart("spare")], (0, 2))
    assert play(*story, min_nodes=1) == ([Drain(), Restart("shrink")], (0,))
    assert play(*story)[0] == [Drain(), Requeue()]
    assert play(*story, requeues=0) == ([Drain(), Restart()], (0, 1))


def test_an_ailing_node_is_kept_if_leaving_would_lose_the_state():
    unsaved = events.Drained(step=5, problem="The disk is full.")
    assert play(AILING, unsaved) == ([Drain(), Restart()], (0, 1))


def test_an_ailing_spare_disturbs_nobody_and_is_not_used():
    spare, lost = (
        events.NodeAiling(node=2, host="h", reason=""),
        events.NodeLost(node=1, host="h", reason=""),
    )
    failed = events.Failed(cause="node_lost", step=1, detail="")
    assert play(spare, lost, failed, spare_nodes=2) == ([Restart("spare")], (0, 3))


def test_a_gpu_that_fails_twice_is_left_only_if_the_run_can_do_without():
    assert play(FAULT, FAULT, spare_nodes=1) == ([Restart(), Restart("spare")], (0, 2))
    assert play(FAULT, FAULT) == ([Restart(), Restart()], (0, 1))


def test_nodes_are_ordered_by_switch_and_a_spare_is_taken_from_nearby():
    topology = """SwitchName=a Level=0 LinkSpeed=1 Nodes=n[1,3,6]
SwitchName=b Level=0 LinkSpeed=1 Nodes=n[2,4-5,9]
SwitchName=top Level=1 LinkSpeed=1 Nodes=n[1-9] Switches=a,b"""
    paths = paths_in(topology, [f"n{number}" for number in range(1, 7)])
    assert paths[:2] == [["top", "a"], ["top", "b"]]
    assert NodePool(6, 4).ordered_by(paths).members == (0, 2, 5, 1)
    node_pool = NodePool(6, 2).ordered_by(paths)
    assert NodePool(**vars(node_pool) | {"lost": frozenset({2})}).with_replacements().members == (
        0,
        5,
    )


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n[08-10,3],m5", "n08 n09 n10 n3 m5"),
        ("r[1-2]n[1-2]-ib", "r1n1-ib r1n2-ib r2n1-ib r2n2-ib"),
    ],
)
def test_host_lists(text, hosts):
    assert expand_hosts(text) == hosts.split()


@pytest.mark.parametrize("text", ["n[1-999999999]", "n[1-999]x[1-999]", "n[1", "n[a]", "a,,b"])
def test_a_huge_or_broken_host_list_is_refused(text):
    with pytest.raises(SlurmError):
        expand_hosts(text)


@given(st.text("n019[]-, ", max_size=14))
def test_any_text_is_a_host_list_or_is_refused(text):
    with contextlib.suppress(SlurmError):
        assert not {*"[],"} & {*"".join(expand_hosts(text))}


@given(st.lists(st.integers(0, 9)))
def test_consecutive_numbers_survive_a_message(numbers):
    assert [*pickle.loads(pickle.dumps(IntRanges(numbers)))] == numbers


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


@given(st.integers(1, 40), st.integers(1, 40), st.data())
def test_each_rank_restores_every_part_once_from_a_few_replicas(before, after, data):
    saved, layout, savers = ParallelDims(before, 2), ParallelDims(after, 2), min(before, MAX_SAVERS)
    rank = data.draw(st.integers(0, layout.workers - 1))
    replicas = {source // 2 for source in source_ranks(saved, layout, rank, savers)}
    assert max(replicas) < before
    assert sorted(replica % savers for replica in replicas) == [*range(savers)]


def test_a_nodes_workers_share_a_message_and_none_waits_for_ever_for_the_others():
    convoys, sent = Batcher(), []
    with ThreadPoolExecutor(8) as threads:
        [*threads.map(lambda rank: convoys.join("a", rank, 8, sent.append), range(8))]
    assert sorted(rank for ranks in sent for rank in ranks) == [*range(8)]
    assert len(sent) < 8
    with pytest.raises(ZeroDivisionError):
        convoys.join("a", 0, 8, lambda _: 1 / 0)
