"""Site recipes, their sbatch files, and changes to a job's resources."""

import pytest

from monarch_slurm import InputError, load_recipe
from monarch_slurm.cli.launch import write_starter_files
from monarch_slurm.launch.preflight import check_site
from monarch_slurm.launch.record import BatchFile
from monarch_slurm.launch.sbatch_file import with_changes
from monarch_slurm.rocm.presets import check_presets
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.sbatch import sbatch_options
from tests.support.runs import SMALL


def recipe(*overrides):
    return load_recipe(SMALL, overrides)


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


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("cluster.nodes=4", {"--gpus=mi300x:8", "--cpus-per-gpu=2", "--mem-per-gpu=9"}),
        ("slurm.gpus_per_node=1", {"--gpus-per-node=1", "--cpus-per-gpu=2", "--mem-per-gpu=9"}),
        ("slurm.extra.mem=5G", {"--gpus=mi300x:4", "--cpus-per-gpu=2", "--mem=5G"}),
        (
            "slurm.extra.cpus-per-task=3",
            {"--gpus=mi300x:4", "--cpus-per-task=3", "--mem-per-gpu=9"},
        ),
    ],
)
def test_a_change_given_to_resume_replaces_the_options_that_it_contradicts(change, expected):
    kept = BatchFile("script.sh", ["--gpus=mi300x:4", "--cpus-per-gpu=2", "--mem-per-gpu=9"], [])
    before = load_recipe(SMALL, ["cluster.nodes=2"])
    options = with_changes(kept, before, load_recipe(before, [change]), RunDir("run")).options
    assert {word for word in options if word.startswith(("--gpus", "--cpus", "--mem"))} == expected
