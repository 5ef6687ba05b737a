"""Absurd sizes are refused when the recipe is read, and a recipe knows which keys were set."""

import json
from dataclasses import asdict, replace

import pytest

from monarch_slurm import InputError, load_recipe
from monarch_slurm.recipe import OptimizerSection, Recipe
from monarch_slurm.recipe.keys import KEYS, recipe_from_dict, set_by_user

SIZES = [name for name, key in KEYS.items() if name.startswith("model.") and key.kind is int]
SIZES += ["train.global_batch", "train.micro_batch", "phases.5.global_batch", "slurm.gpus_per_node"]
SIZES += ["parallel.replicate", "parallel.shard", "parallel.tensor", "cluster.threads_per_proc"]


@pytest.mark.parametrize("name", SIZES)
def test_a_billion_is_refused_in_every_size_key(name):
    with pytest.raises(InputError, match=f"{name} must be .*at most"):
        load_recipe(Recipe(), [f"{name}=1000000000"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.layers=4000 model.dim=65536", r"2\.1e\+14 parameters"),
        ("train.global_batch=4e6 model.seq_len=131072", "524,288,000,000 tokens"),
        ("optimizer.warmup_steps=1e99", "optimizer.warmup_steps must be at most"),
    ],
)
def test_absurd_totals_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_recipe(Recipe(), settings.split())


def test_a_key_counts_as_set_even_at_its_default_and_after_storing(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text("optimizer: {lr: 3e-4}\n")
    stored = json.loads(json.dumps(asdict(load_recipe(path, ["optimizer.beta1=0.9"]))))
    resumed = load_recipe(recipe_from_dict(stored), ["optimizer.eps=1e-8"])
    assert set_by_user(resumed, "optimizer") == {"lr": 3e-4, "beta1": 0.9, "eps": 1e-8}
    assert set_by_user(resumed, "model") == {}
    changed = replace(resumed, model=replace(resumed.model, rope_theta=5.0))
    assert set_by_user(load_recipe(changed), "model") == {"rope_theta": 5.0}


def test_keys_of_an_object_are_set_but_those_that_an_earlier_release_stored_are_not():
    recipe = load_recipe(Recipe(optimizer=OptimizerSection(lr=0.5)))
    assert set_by_user(recipe, "optimizer") == {"lr": 0.5}
    del (stored := asdict(recipe))["unset_keys"]
    assert set_by_user(load_recipe(recipe_from_dict(stored)), "optimizer") == {}
