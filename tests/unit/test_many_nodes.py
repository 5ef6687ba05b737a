"""The parts that only a large or an uneven cluster brings out."""

import contextlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm.actor import IntRanges
from monarch_slurm.checkpoint.snapshot_store import Batcher
from monarch_slurm.checkpoint.snapshots import source_ranks
from monarch_slurm.errors import SlurmError
from monarch_slurm.recipe.parallel_dims import MAX_SAVERS, ParallelDims
from monarch_slurm.slurm.commands import expand_hosts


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
