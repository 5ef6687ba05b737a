"""The Llama's attention."""

import dataclasses

import torch

from monarch_slurm.models.llama import Llama, _rotate, rotation_table
from monarch_slurm.recipe import ModelSection

CONFIG = ModelSection(dim=32, layers=2, heads=4, kv_heads=2)


def test_the_model_does_not_see_the_future():
    model = Llama(CONFIG)
    model.initialize(0)
    one, other = model(torch.tensor([[1, 2, 3, 4], [1, 2, 9, 4]]))
    torch.testing.assert_close(one[:2], other[:2])
    assert not torch.allclose(one[3], other[3])


def test_grouped_heads_equal_repeated_heads():
    grouped, full = Llama(CONFIG), Llama(dataclasses.replace(CONFIG, kv_heads=4))
    full.load_state_dict(
        {
            name: weight.view(2, 8, 32).repeat_interleave(2, 0).view(32, 32)
            if "k_proj" in name or "v_proj" in name
            else weight
            for name, weight in grouped.state_dict().items()
        }
    )
    tokens = torch.arange(12)[None]
    torch.testing.assert_close(grouped(tokens), full(tokens))


def test_rotary_scores_depend_on_distance_alone():
    query, key = torch.randn(2, 1, 8, generator=torch.Generator().manual_seed(0)).expand(2, 10, 8)
    rotation = rotation_table(CONFIG, 10)
    scores = _rotate(query, rotation) @ _rotate(key, rotation).T
    torch.testing.assert_close(scores[3, 1], scores[9, 7])
    assert not torch.isclose(scores[3, 1], scores[3, 2])
