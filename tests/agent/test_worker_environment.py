"""The environment variables that an agent gives its workers."""

import pytest

from monarch_slurm import load_recipe
from monarch_slurm.agent.worker_env import worker_environment
from tests.support.runs import SMALL, TINY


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


@pytest.mark.parametrize("mode", ["recovery.scope=replica", "parallel.strategy=diloco"])
def test_torch_may_not_end_a_worker_that_has_outlived_a_peer(mode):
    names = ["ASYNC_ERROR_HANDLING", "DUMP_ON_TIMEOUT", "ENABLE_MONITORING"]

    def values(*overrides, **inherited):
        given = worker_environment(inherited, load_recipe(TINY, overrides), "lo", rocm=True)
        return [given.get(f"TORCH_NCCL_{name}") for name in names]

    assert values(mode) == ["0", "0", "0"]
    assert values(mode, TORCH_NCCL_DUMP_ON_TIMEOUT="1") == ["0", "1", "0"]
    assert values() == [None, None, None]
