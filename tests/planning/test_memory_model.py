"""At full width and world size, but with two layers. tests/benchmarks/memory.py has them all."""

from dataclasses import replace

import pytest

from monarch_slurm.planning.planner import with_planned_layout
from tests.planning.llama3 import SHIPPED, load

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tracer")]


def ratio(recipe):
    from tests.planning.tracing import estimated_and_traced

    _, estimate, traced = estimated_and_traced(
        replace(recipe, model=replace(recipe.model, layers=2))
    )
    return estimate / traced


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_recipe_steps_in_its_planned_layout_within_5_percent_of_the_estimate(name):
    recipe = load(name)
    assert ratio(with_planned_layout(recipe, recipe.cluster.nodes)) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("shard", "tensor", "overrides"),
    [
        (1, 1, "train.micro_batch=8"),
        (8, 1, "train.micro_batch=8 train.activation_checkpointing=selective"),
        (8, 1, "train.micro_batch=8 data.mask_documents=true"),
        (8, 1, "parallel.zero_stage=2 model.seq_len=512"),
        (2, 4, "train.micro_batch=2 train.global_batch=4"),
    ],
)
def test_the_estimate_follows_the_layout_and_the_options(shard, tensor, overrides):
    recipe = load("llama3_8b", f"parallel.shard={shard} parallel.tensor={tensor} {overrides}")
    assert ratio(recipe) == pytest.approx(1, abs=0.05)
