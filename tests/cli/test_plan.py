import json
import re
import subprocess
import sys
from argparse import Namespace

import pytest

from monarch_slurm.cli.prepare import plan
from monarch_slurm.errors import InputError
from tests.planning.llama3 import SHIPPED, load, path_of
from tests.support.runs import REPOSITORY

pytestmark = pytest.mark.slow


@pytest.fixture
def run(capsys, tracer):
    def run(name, overrides="", as_json=False):
        status = plan(Namespace(recipe=path_of(name), overrides=overrides.split(), json=as_json))
        output = capsys.readouterr().out
        return status, json.loads(output) if as_json else output

    return run


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_recipe_fits_the_nodes_of_its_sbatch_file(run, name):
    status, found = run(name, as_json=True)
    assert (status, found["fits"], found["changes"]) == (0, True, [])
    assert found["parameters"] == (70_553_706_496 if "70b" in name else 8_030_261_248)
    script = (REPOSITORY / f"sbatch/{name}.sbatch").read_text()
    assert f"--nodes={load(name).cluster.nodes}\n" in script
    assert f"run recipes/{name}.yaml" in script


def test_the_manual_shows_what_is_printed(run):
    assert run("llama3_8b")[1] in (REPOSITORY / "docs/planning.md").read_text()


def test_a_misfit_exits_1_with_the_table_and_the_changes(run):
    too_large = "train.micro_batch=8 parallel.tensor=1"
    status, output = run("llama3_8b", too_large)
    assert status == 1
    assert re.search(r"activations +\d.*GiB more.*train.micro_batch=2", output, re.DOTALL)
    assert "train.micro_batch=2" in run("llama3_8b", too_large, True)[1]["changes"]


@pytest.mark.parametrize(
    ("overrides", "copies"),
    [
        ("", 2),
        ("recovery.snapshots=false", 1),
        ("cluster.nodes=2", 4 / 2),
        ("cluster.nodes=8", 4),  # eight replicas of one worker save, all on the first node
    ],
)
def test_a_node_holds_two_slots_of_its_own_state_and_two_of_its_buddys(run, overrides, copies):
    found = run("llama3_8b", overrides, as_json=True)[1]
    parts = found["host"]["parts"]
    assert parts["staging"] + parts["snapshots"] == copies * 12 * found["parameters"]


def test_snapshots_that_lack_room_are_no_reason_to_refuse(run):
    status, output = run("llama3_8b", "slurm.extra.mem=153600")
    assert status == 0
    assert "of 150.0" in output
    assert "no room for snapshots" in output


def test_the_vocabulary_is_the_tokenizers(run):
    sizes = ("model.vocab_size=256", "model.vocab_size=auto data.tokenizer=bytes")
    assert run("llama3_8b", sizes[0]) == run("llama3_8b", sizes[1])


@pytest.mark.parametrize(
    ("overrides", "fix"),
    [
        ("cluster.gpu=auto", "cluster.gpu="),
        ("cluster.device=cpu", "cluster.device=gpu"),
        ("run.script=a", "own code"),
        ("run.task=a:B", "shape of each batch"),
        ("slurm.extra.mem=lots", "480G"),
        ("model.vocab_size=auto data.files=[/nowhere]", "model.vocab_size=N"),
    ],
)
def test_bad_input_names_the_fix(run, overrides, fix):
    with pytest.raises(InputError, match=fix):
        run("llama3_8b", overrides)


def test_planning_imports_no_torch():
    code = (
        "import sys; from monarch_slurm.cli import main; "
        "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, "plan", path_of("llama3_8b")], check=True)
