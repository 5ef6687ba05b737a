"""torch's own DataLoader goes on with the batches that it would have given."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader

from monarch_slurm.checkpoint.loader_position import LoaderPosition
from tests.support.noisy_data import Noisy

pytestmark = pytest.mark.slow


class ShufflesEachBucket:
    def __iter__(self):
        for first in range(0, 24, 6):
            yield from (first + torch.randperm(6)).tolist()


class DrawsEachIndex:
    def __iter__(self):
        return (int(torch.randint(24, ())) for _ in range(24))


def read(sampler, workers, saved=None):
    """Return each batch, and the state after it. Dropout draws numbers between the batches."""
    torch.manual_seed(0)
    data = range(24) if workers else Noisy(24)
    loader = DataLoader(data, batch_size=2, sampler=sampler(), num_workers=workers)
    position, batches, states = LoaderPosition(loader), [], []
    if saved:
        position.load_state_dict(saved[0])
        position.begin_at(position.batches)
        torch.set_rng_state(saved[1])
    position.follows_next_iterator = True
    for batch in loader:
        batches.append(((batch if workers else batch["inputs"][:, 0]).tolist(), torch.rand(())))
        states.append((copy.deepcopy(position.state_dict()), torch.get_rng_state()))
    return batches, states


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("sampler", [ShufflesEachBucket, DrawsEachIndex])
def test_a_sampler_may_draw_from_the_global_generator_during_the_epoch(sampler, workers):
    expected, states = read(sampler, workers)
    batches, later_states = read(sampler, workers, states[4])
    assert batches == expected[5:]
    assert read(sampler, workers, later_states[2])[0] == expected[8:]
