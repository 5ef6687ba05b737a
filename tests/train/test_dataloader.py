"""Which samples each rank gets in each step."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm import load_recipe
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.recipe.phases import sample_numbers_at
from monarch_slurm.train.dataloader import BatchPlan, split_batch
from tests.support.runs import SMALL


@given(st.integers(1, 60), st.integers(1, 9), st.none() | st.integers(1, 9))
def test_ranks_share_a_batch_exactly_and_run_equally_many_passes(size, workers, micro_batch):
    batch = range(100, 100 + size)
    shares = [split_batch(batch, workers, rank, micro_batch) for rank in range(workers)]
    assert [number for share in shares for part in share for number in part] == list(batch)
    assert len({len(share) for share in shares}) == 1
    assert max(len(part) for share in shares for part in share) <= (micro_batch or size)
    assert all(shares[0])


PHASES = ["phases.3.global_batch=7", "phases.4.skip_samples=100", "phases.9.global_batch=12"]


@pytest.mark.parametrize("steps_done", [0, 2, 3, 5, 9])
def test_a_plan_gives_any_steps_batch_without_walking_through_the_earlier_ones(steps_done):
    recipe, used = load_recipe(SMALL, PHASES), 1000
    plan = BatchPlan(recipe, ParallelDims(1, 1), 1, steps_done, used)
    for step in range(steps_done + 1, 14):
        assert plan.batch(step) == sample_numbers_at(recipe, step, used)
        used = plan.batch(step).stop


def test_a_joining_replica_gets_no_samples_and_a_tensor_group_gets_the_same():
    layout = ParallelDims(3, 2, 2)
    plan = BatchPlan(load_recipe(SMALL, ["train.global_batch=6"]), layout, layout.data_parallel)
    passes = [plan.training(2, rank, [0, 2]) for rank in range(layout.workers)]
    assert passes[0::2] == passes[1::2]
    numbers = [[list(each.numbers) for each in own] for own in passes[0::2]]
    assert numbers == [[[6], [7]], [[8], []], [], [], [[9], [10]], [[11], []]]
    assert [(list(each.to_read), each.is_last) for each in passes[2]] == [([8], False), ([6], True)]
