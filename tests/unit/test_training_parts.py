import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from monarch_slurm import InputError, load_recipe
from monarch_slurm.agent.worker_env import worker_environment
from monarch_slurm.controller.monitors.preemption import save_margin
from monarch_slurm.models.llama import Llama, _rotate, rotation_table
from monarch_slurm.recipe import ClusterSection, ModelSection, OptimizerSection
from monarch_slurm.train.dataloader import split_batch
from monarch_slurm.train.devices import choose_device
from monarch_slurm.train.optimizer import learning_rate
from tests.support.runs import SMALL


@given(st.integers(1, 60), st.integers(1, 9), st.none() | st.integers(1, 9))
def test_ranks_share_a_batch_exactly_and_run_equally_many_passes(size, workers, micro_batch):
    batch = range(100, 100 + size)
    shares = [split_batch(batch, workers, rank, micro_batch) for rank in range(workers)]
    assert [number for share in shares for part in share for number in part] == list(batch)
    assert len({len(share) for share in shares}) == 1
    assert max(len(part) for share in shares for part in share) <= (micro_batch or size)
    assert all(shares[0])


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", {1: 0.1, 10: 1, 60: 0.55, 110: 0.1, 999: 0.1}),
        ("wsd", {5: 0.5, 11: 1, 88: 1, 99: 0.55, 110: 0.1, 999: 0.1}),
    ],
)
def test_schedules(schedule, rates):
    config = OptimizerSection(lr=1, warmup_steps=10, schedule_steps=110, schedule=schedule)
    assert {step: learning_rate(config, step) for step in rates} == pytest.approx(rates)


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


def test_gpus_are_used_where_found_and_required_where_asked_for():
    auto = ClusterSection()
    assert choose_device(auto, {"a": 8, "b": 8}, job_has_gpus=False) == ("cuda", 8)
    assert choose_device(auto, {"a": 0}, job_has_gpus=False) == ("cpu", 1)
    assert choose_device(ClusterSection(device="cpu"), {"a": 8}, job_has_gpus=True) == ("cpu", 1)
    for cluster, gpus, job_has_gpus, message in [
        (auto, {"a": 0}, True, "no GPU on a"),
        (auto, {"a": 8, "b": 0}, False, "no GPU on b"),
        (ClusterSection(device="gpu"), {"a": 0}, False, "no GPU on a"),
        (ClusterSection(procs_per_node=4), {"a": 2}, False, "has only 2"),
    ]:
        with pytest.raises(InputError, match=message):
            choose_device(cluster, gpus, job_has_gpus=job_has_gpus)


def test_devices_are_masked_once_and_the_recipe_has_the_last_word():
    masks = dict.fromkeys(
        ["ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"], "2,3"
    )
    inherited = masks | {"HIP_VISIBLE_DEVICES": "1", "A": "1", "GLOO_SOCKET_IFNAME": "mine"}
    recipe = load_recipe(SMALL, ["env.A=null", "env.B=2"])
    assert worker_environment(inherited, recipe, "eth0", rocm=True) == {
        "ROCR_VISIBLE_DEVICES": "2,3",
        "HIP_VISIBLE_DEVICES": "1",
        "GLOO_SOCKET_IFNAME": "mine",
        "NCCL_SOCKET_IFNAME": "eth0",
        "TORCH_FR_BUFFER_SIZE": "2000",
        "TORCH_NCCL_ENABLE_TIMING": "1",
        "B": "2",
    }
    assert masks.items() <= worker_environment(inherited, recipe, "eth0", rocm=False).items()


def test_the_margin_before_the_time_limit_follows_the_save_time():
    day = 86400
    assert save_margin([1], 1, day) < 20
    assert 200 < save_margin([100], 1, day) < 400
    assert save_margin([], 1, day) > 600
    assert save_margin([100], 1, 60) == 30
