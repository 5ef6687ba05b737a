"""The workers' variables: presets, caches, and search paths in a container.

The environment variables that an agent gives its workers.
"""

import os
from pathlib import Path

import pytest

from monarch_slurm import load_recipe
from monarch_slurm.agent.worker_env import cache_variables, is_local, worker_environment
from monarch_slurm.rocm.presets import describe
from monarch_slurm.slurm import command_proxy
from monarch_slurm.slurm.container_main import FALLBACK_HOME, PACKAGE_HOME, inner_environment
from tests.support.runs import SMALL, TINY


def recipe(*overrides):
    return load_recipe(SMALL, overrides)


def variables(*overrides, nodes=2, **inherited):
    inherited["SLURM_JOB_NUM_NODES"] = str(nodes)
    return worker_environment(inherited, recipe(*overrides), "hsn0", rocm=True)


def test_a_preset_gives_way_to_the_user_and_says_so(monkeypatch):
    keys = ["cluster.presets=[Frontier, mi250x]", "env.NCCL_NET=null", "env.NCCL_CROSS_NIC=0"]
    keys += ["cluster.interface=hsn0"]
    given = variables(*keys, FI_MR_CACHE_MONITOR="kdreg2")
    assert (given["NCCL_NET_GDR_LEVEL"], given["HSA_NO_SCRATCH_RECLAIM"]) == ("PHB", "1")
    assert (given["NCCL_CROSS_NIC"], given["FI_MR_CACHE_MONITOR"]) == ("0", "kdreg2")
    assert given["NCCL_SOCKET_IFNAME"] == "hsn0"
    assert "NCCL_NET" not in given
    monkeypatch.setenv("FI_MR_CACHE_MONITOR", "kdreg2")
    text = "\n".join(describe(recipe(*keys), nodes=2))
    assert "NCCL_NET_GDR_LEVEL=PHB (olcf/" in text
    assert "NCCL_NET=OFI is left out, as env.NCCL_NET unsets it" in text
    assert "your environment has FI_MR_CACHE_MONITOR=kdreg2" in text


@pytest.mark.parametrize(
    ("preset", "name", "value"),
    [
        ("slingshot", "FI_MR_CACHE_MONITOR", "userfaultfd"),
        ("lumi", "FI_MR_CACHE_MONITOR", "userfaultfd"),
        ("frontier", "FI_MR_CACHE_MONITOR", "kdreg2"),
        ("mi300x", "HSA_NO_SCRATCH_RECLAIM", "1"),
    ],
)
def test_a_preset_alone_has_what_rccl_needs_to_start_and_not_to_hang(preset, name, value):
    assert variables(f"cluster.presets={preset}")[name] == value


def test_presets_give_nothing_that_is_unsafe_where_the_job_runs():
    assert describe(recipe()) == []
    on_lumi = variables("cluster.presets=[lumi, slingshot, mi250x]")
    assert on_lumi["NCCL_SOCKET_IFNAME"] == "hsn0,hsn1,hsn2,hsn3"
    assert not {"NCCL_NET_GDR_LEVEL", "FI_CXI_RDZV_PROTO"} & on_lumi.keys()
    allowed = variables("cluster.presets=slingshot", SLURM_NETWORK="disable_rdzv_get")
    assert allowed["FI_CXI_RDZV_PROTO"] == "alt_read"
    alone = variables("cluster.presets=[mi300x, roce]", nodes=1)
    assert "GPU_MAX_HW_QUEUES" in alone
    assert "NCCL_NET" not in alone


def test_caches_are_private_last_through_jobs_and_give_way_to_the_user(tmp_path):
    chosen = recipe(f"cluster.cache_dir={tmp_path}/$WHO", "env.MIOPEN_USER_DB_PATH=null")
    first, second = (cache_variables(chosen, {"WHO": "me", "SLURM_JOB_ID": job}) for job in "12")
    assert len(first) == 3
    assert all(map(os.path.isdir, first.values()))
    assert [name for name in first if first[name] != second[name]] == ["MIOPEN_CUSTOM_CACHE_DIR"]
    root = Path(first["TRITON_CACHE_DIR"]).parent
    assert (root.parent, root.stat().st_mode & 0o777) == (tmp_path / "me", 0o700)
    root.chmod(0o777)
    [other] = cache_variables(chosen, {"WHO": "me", "TORCHINDUCTOR_CACHE_DIR": "/mine"}).values()
    assert root not in Path(other).parents


def test_a_shared_or_noexec_folder_is_no_place_for_caches():
    mounts = "a / ext4 rw 0 0\nb /my\\040work lustre rw 0 0\nc /tmp tmpfs rw,noexec 0 0\n"
    mounts += "d /my\\040work/nvme xfs rw 0 0"
    paths = ["/var/tmp", "/my work/tmp", "/tmp", "/tmpx", "/my work/nvme/me"]
    assert [is_local(path, mounts) for path in paths] == [True, False, False, True, True]


def test_the_image_keeps_its_search_paths_and_our_package_stays_on_them():
    exported = {"PATH": ["/host", "/staged:/host"], "GONE": ["1", None], "NEW": [None, "2"]}
    welcome = {"job": {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}, "exported": exported}
    assert inner_environment({"PATH": "/image", "GONE": "1", "SLURM_STEP_ID": "1"}, welcome) == {
        "PATH": "/staged:/image",
        "NEW": "2",
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "1",
        "PYTHONPATH": PACKAGE_HOME,
    }
    inside = variables("env.PYTHONPATH=/mine", **{command_proxy.PROXY_VARIABLE: "any"})
    assert inside["PYTHONPATH"] == f"{PACKAGE_HOME}:/mine"
    agents = {
        command_proxy.PROXY_VARIABLE: "any",
        "PYTHONPATH": f"{FALLBACK_HOME}/yaml:{PACKAGE_HOME}:/torch",
    }
    inside = variables("env.PYTHONPATH=/mine", **agents)
    assert inside["PYTHONPATH"] == f"{FALLBACK_HOME}/yaml:{PACKAGE_HOME}:/mine:/torch"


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
