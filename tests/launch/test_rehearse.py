"""What a rehearsal changes in the recipe, and what it notices."""

import pytest

from monarch_slurm import load_recipe
from monarch_slurm.errors import InputError
from monarch_slurm.launch import rehearse
from monarch_slurm.launch.preflight import rundir_of
from monarch_slurm.launch.rehearse import compare_audits
from tests.support.runs import SMALL

pytestmark = pytest.mark.usefixtures("elsewhere")


def test_a_rehearsal_keeps_out_of_the_real_run_directory(tmp_path):
    overrides = [f"run.dir={tmp_path}/real", "data.files=a.txt", "env.OUT=${run.dir}/out"]
    given = []
    rehearse.rehearse(load_recipe(SMALL, overrides), given.append)
    assert given[0].env["OUT"] == f"{rundir_of(given[0])}/out"


def test_a_script_is_rehearsed_only_if_its_code_may_have_a_loop(tmp_path):
    (tmp_path / "train.py").write_text("import engine")
    (tmp_path / "other.py").write_text("from monarch_slurm import Loop")
    (tmp_path / "engine.py").write_text("")
    overrides = [f"run.dir={tmp_path}/real", f"run.script={tmp_path}/train.py"]
    recipe, given = load_recipe(SMALL, [*overrides, "run.args=--out=${run.dir}/x"]), []
    with pytest.raises(InputError, match="a script that uses Loop"):
        rehearse.rehearse(recipe, given.append)
    (tmp_path / "engine.py").write_text("import other")
    rehearse.rehearse(recipe, given.append)
    assert given[0].run.args == [f"--out={rundir_of(given[0])}/x"]


def test_a_rehearsal_notices_a_wrong_state_and_wrong_samples():
    good = {
        "staged": {("r", 5): {"x"}},
        "restored": {("r", 5): {"x"}},
        "samples": {("r", 1): {"s"}},
    }
    bad = good | {"restored": {("r", 5): {"y"}}, "samples": {("r", 1): {"s", "t"}}}
    assert [passed for _, passed in compare_audits(good, good)] == [True, True]
    assert [passed for _, passed in compare_audits(good, bad)] == [False, False]
