"""Tests that have yet to move to the packages that they cover."""

from monarch_slurm import load_recipe
from monarch_slurm.agent.takeover import Poll
from monarch_slurm.checkpoint.snapshot_store import cgroup_rooms
from monarch_slurm.launch.rehearse import compare_audits
from monarch_slurm.recipe.parallel_dims import ParallelDims, plan_shrunk_layout
from monarch_slurm.slurm.job import choose_excluded
from tests.support.runs import TINY


def test_shrinking_drops_whole_replicas():
    hsdp = ["parallel.strategy=hsdp", "parallel.shard=4", "parallel.replicate=2"]
    assert plan_shrunk_layout(
        load_recipe(TINY, [*hsdp, "cluster.min_nodes=1"]), 4, 3, 2
    ) == ParallelDims(1, 4)
    assert plan_shrunk_layout(load_recipe(TINY, [*hsdp, "cluster.min_nodes=3"]), 4, 3, 2) is None


def test_only_a_majority_or_a_half_that_reaches_slurm_may_take_over():
    def may(reached, voters, slurm):
        return Poll(dict.fromkeys(reached, "waiting")).is_quorum(set(range(voters)), lambda: slurm)

    assert may([1, 2], 3, slurm=False) and may([1], 2, slurm=True)
    assert not may([1], 3, slurm=True) and not may([1], 2, slurm=False)


def test_exclusion_keeps_the_users_nodes_and_leaves_room_to_schedule():
    partition = list("abcdefg")
    assert choose_excluded(list("abcd"), ["g", "a"], partition, needed=2) == ["g", "d", "c"]
    assert choose_excluded(["a"], [], partition, needed=7) == []


def test_the_tightest_cgroup_counts(tmp_path):
    for path, limit in (("job", "1000"), ("job/step", "max")):
        (tmp_path / path).mkdir()
        (tmp_path / path / "memory.max").write_text(limit)
        (tmp_path / path / "memory.stat").write_text("anon 300\nfile 650\nshmem 50\n")
    assert cgroup_rooms(tmp_path, "0::/job/step\n") == [650]


def test_a_rehearsal_notices_a_wrong_state_and_wrong_samples():
    good = {
        "staged": {("r", 5): {"x"}},
        "restored": {("r", 5): {"x"}},
        "samples": {("r", 1): {"s"}},
    }
    bad = good | {"restored": {("r", 5): {"y"}}, "samples": {("r", 1): {"s", "t"}}}
    assert [passed for _, passed in compare_audits(good, good)] == [True, True]
    assert [passed for _, passed in compare_audits(good, bad)] == [False, False]
