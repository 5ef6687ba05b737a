"""Presets, caches, site files and the parts of a container's job, without a cluster."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from monarch_slurm import InputError, load_recipe
from monarch_slurm.agent.node_setup import run_node_setup
from monarch_slurm.agent.worker_env import cache_variables, is_local, worker_environment
from monarch_slurm.errors import SlurmError
from monarch_slurm.launch.init import write_starter_files
from monarch_slurm.launch.preflight import check_site
from monarch_slurm.rocm.presets import check_presets, describe
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm import command_proxy, commands, container
from monarch_slurm.slurm.container_main import FALLBACK_HOME, PACKAGE_HOME, inner_environment
from monarch_slurm.slurm.image_mount import root_offset
from monarch_slurm.slurm.sbatch import sbatch_options
from tests.support.runs import REPOSITORY, SMALL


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


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["cluster.presets=slingshoot"], "Did you mean slingshot"),
        (["cluster.presets=[lumi, frontier]"], "different sites"),
        (["cluster.presets=[lumi, roce]"], "different fabrics"),
        (["slurm.node_setup=if true"], "slurm.node_setup is not valid shell"),
        (["slurm.container=absent.sif"], "does not exist"),
        (["slurm.container=docker://a", "slurm.container_args=--net"], "cut the nodes off"),
        (["slurm.container=docker://a", "run.dir=/a,b"], "commas and colons"),
    ],
)
def test_a_bad_site_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        check_presets(loaded := recipe(*overrides))
        check_site(loaded)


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


@pytest.mark.parametrize("site", ["lumi", "lumi_ai_factory", "frontier", "mi300x"])
def test_a_site_recipe_agrees_with_its_sbatch_file_over_the_users_site_file(
    site, tmp_path, monkeypatch
):
    list(write_starter_files(tmp_path))
    (own := tmp_path / "monarch-slurm/site.yaml").parent.mkdir()
    own.write_text("slurm: {account: mine, time: 5}")
    monkeypatch.delenv("MONARCH_SLURM_SITE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (path := tmp_path / "recipes/mine.yaml").write_text(f"base: [mi300x.yaml, sites/{site}.yaml]")
    loaded = load_recipe(path)
    assert (site == "lumi_ai_factory") == str(loaded.slurm.container).startswith(
        "/appl/local/laifs/"
    )
    check_site(load_recipe(loaded, ["slurm.container=docker://elsewhere"]))
    options = sbatch_options(loaded, RunDir("run"))
    assert options["account"] == "mine"
    lines = (tmp_path / f"sbatch/{site.partition('_')[0]}.sbatch").read_text().splitlines()
    asked = dict(line[10:].partition("=")[::2] for line in lines if line.startswith("#SBATCH --"))
    del asked["job-name"]
    assert {name: value or True for name, value in asked.items()}.items() <= options.items()


def test_node_setup_returns_what_it_exports_and_must_reach_its_end():
    exported = run_node_setup(["export A='two\nlines'", "B=private", "cd /", "unset HOME"])
    assert exported == {k: v for k, v in os.environ.items() if k != "HOME"} | {"A": "two\nlines"}
    for line in ("false", "exit 0"):
        with pytest.raises(InputError, match="node_setup failed"):
            run_node_setup([line])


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


def test_the_runs_folders_are_bound_once_each_and_join_the_users_mounts(tmp_path, monkeypatch):
    for name in ("work/run", "far", "text"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "work/tokens").symlink_to(tmp_path / "far")
    monkeypatch.chdir(tmp_path / "work")
    keys = ["run.dir=run", "data.files=[tokens, ../text/*.txt]", "slurm.container=a#b:1"]
    chosen = recipe(*keys, "slurm.container_args=[--container-mounts, /a:/b, --container-writable]")
    paths = container.needed_paths(chosen)
    assert paths == [str(tmp_path / name) for name in ("far", "text", "work")]
    image, mounts, _, theirs = container.pyxis_options(chosen.slurm, paths)
    assert (image, theirs) == ("--container-image=a#b:1", "--container-writable")
    assert mounts.endswith(f"{REPOSITORY}/monarch_slurm:{PACKAGE_HOME}/monarch_slurm,/a:/b")


def test_only_a_plain_image_is_mounted_by_us():
    root = "4    |1       |NONE    |45056-90112   |FS (Squashfs/*System/amd64)\n"
    assert root_offset(root) == 45056
    assert root_offset(root + "5    |1  |NONE |90112-99000 |FS (Ext3/Overlay/amd64)") is None
    assert root_offset(root.replace("Squashfs", "Encrypted squashfs")) is None


def test_the_go_between_runs_only_slurms_commands_and_in_the_hosts_environment():
    def call(arguments, *, stdin, env):
        if arguments[0] == "scancel":
            raise SlurmError("Invalid job id")
        return f"{arguments} {stdin} {env['ADDED']} {'HOME' in env} {'OF_THE_IMAGE' in env}"

    command_proxy.SlurmProxy(address := command_proxy.new_proxy_address(), call, {})
    inside = f"""
import os
from monarch_slurm.slurm import command_proxy, commands
env = {{name: value for name, value in os.environ.items() if name != "HOME"}}
print(commands.call(["sbatch", "a b"], stdin="script", env=env | {{"ADDED": "1"}}))
commands.cancel("5")
command_proxy.ask({address!r}, ["true"], "", None, 60)
"""
    env = os.environ | {command_proxy.PROXY_VARIABLE: address, "OF_THE_IMAGE": "1"}
    result = subprocess.run([sys.executable, "-c", inside], env=env, capture_output=True, text=True)
    assert result.stdout == "['sbatch', 'a b'] script 1 False False\n"
    assert "true is not one of" in result.stderr


def test_a_go_between_that_is_gone_is_a_slurm_error(monkeypatch):
    monkeypatch.setenv(command_proxy.PROXY_VARIABLE, command_proxy.new_proxy_address())
    with pytest.raises(SlurmError, match="gave no answer"):
        commands.cluster_name()


def test_the_agent_dies_with_its_go_between():
    address = command_proxy.new_proxy_address()

    def started(statement):
        code = f"from monarch_slurm.slurm.command_proxy import *; {statement}; print(); input()"
        command = [sys.executable, "-uc", code]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert process.stdout.readline()
        return process

    with (
        started(f"SlurmProxy({address!r}, None, {{}})") as outside,
        started(f"greet({address!r})") as agent,
    ):
        assert agent.poll() is None
        outside.kill()
        assert agent.wait(30) == -9
