import os
import subprocess
from pathlib import Path

import pytest

from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.launch.sweep import split_words, sweep_members
from monarch_slurm.recipe.load import load_recipe
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, events, write_json
from monarch_slurm.rundir.journal import Journal
from monarch_slurm.rundir.redaction import Redactor, private_texts
from monarch_slurm.slurm.sbatch import batch_script
from monarch_slurm.slurm.srun import after_setup
from tests.support.privacy import MARK
from tests.support.runs import SMALL

RECIPE = {
    "env": {
        "HF_TOKEN": "hf_a1b2c3d4e5f6",
        "URL": "https://me:pw12345@db",
        "N": "0,1,2,3",
        "OFF": None,
    },
    "run": {"args": ["--password=hunter2", "--learning-rate", "0.00003", "100000", "/runs/mine"]},
    "slurm": {"setup": ["module load rocm", "export WANDB_API_KEY='YWJjZGVm==' && false"]},
}


@pytest.mark.parametrize(
    ("message", "redacted"),
    [
        ("401 for Bearer%20hf_a1b2c3d4e5f6", "401 for Bearer%20<env.HF_TOKEN>"),
        ("bad password 'pw12345'", "bad password '<env.URL>'"),
        ("unrecognized: --password=hunter2", "unrecognized: <run.args[0]>"),
        ("Namespace(password='hunter2')", "Namespace(password='<run.args[0]>')"),
        ("from: export WANDB_API_KEY='YWJjZGVm==' && false", "from: <slurm.setup[1]>"),
        ("WANDB_API_KEY is YWJjZGVm==", "WANDB_API_KEY is <slurm.setup[1]>=="),
        ("GPUs 0,1,2,3, in <module>: --learning-rate 0.00003 at 1000000, in /runs/mine", None),
    ],
)
def test_a_message_names_the_key_of_each_secret_and_keeps_the_rest(message, redacted):
    redactor = Redactor(private_texts(RECIPE), public="/runs/mine")
    assert redactor.redact(message) == (redacted or message)


def test_the_journal_holds_no_secret_of_the_stored_recipe(tmp_path):
    rundir = RunDir(tmp_path)
    rundir.create()
    write_json(rundir.recipe, {"recipe": RECIPE})
    journal = Journal.claim(rundir, RunState.read(rundir).record, events.Aborted(error="a hunter2"))
    journal.append(events.Failed(cause="exception", step=1, detail="b hunter2"))
    first, second = (event for _, event in RunState.read(rundir).record.entries)
    assert (first.error, second.detail) == ("a <run.args[0]>", "b <run.args[0]>")


@pytest.mark.parametrize("axis", ["env.KEY={0}a,{0}b", "run.args=[--key={0}a],[--key={0}b]"])
def test_a_sweep_shows_no_secret_in_its_members_names_or_values(tmp_path, axis):
    words = [f"run.dir={tmp_path}", axis.format(MARK), "env.ALGO=Ring,Tree"]
    if axis.startswith("run.args"):
        (tmp_path / "script.py").touch()
        words.append(f"run.script={tmp_path}/script.py")
    (recipe := tmp_path / "recipe.yaml").write_text("run: {name: sweep}")
    members = sweep_members(recipe, *split_words(words))[1]
    assert len({member.recipe.run.dir for member in members}) == 4
    for member in members:
        assert MARK not in f"{member.recipe.run.dir} {member.recipe.run.name} {member.values}"
        assert f"ALGO-{member.recipe.env['ALGO']}" in member.recipe.run.dir
        assert MARK in f"{member.recipe.env} {member.recipe.run.args}"


def test_a_member_that_has_its_value_in_its_name_is_still_found(tmp_path):
    (tmp_path / f"KEY-{MARK}a/journal").mkdir(parents=True)
    members = sweep_members(SMALL, *split_words([f"run.dir={tmp_path}", f"env.KEY={MARK}a,b"]))[1]
    assert [Path(member.recipe.run.dir).name for member in members] == [f"KEY-{MARK}a", "KEY-b"]


def test_set_up_lines_are_on_no_command_line_and_in_no_variable_of_the_job():
    command, variables = after_setup([f"KEY={MARK}", "cat /proc/$$/cmdline"], ["env"])
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)
    assert b"bash\0-c\0" in result.stdout
    assert MARK.encode() not in result.stdout


def test_a_batch_script_closes_its_output_before_a_set_up_line_can_fail(tmp_path):
    (script := tmp_path / "script.sh").write_text(batch_script({}, [f"absent-{MARK}"], "true"))
    with (output := tmp_path / "slurm.out").open("w") as file:
        output.chmod(0o644)
        subprocess.run(["bash", script], stdout=subprocess.PIPE, stderr=file)
    assert MARK in output.read_text()
    assert output.stat().st_mode & 0o777 == 0o600


def test_a_first_launch_that_slurm_refuses_leaves_no_secret(tmp_path):
    (tmp_path / "train.py").write_text("")
    (recipe := tmp_path / "recipe.yaml").write_text(f"run: {{script: {tmp_path}/train.py}}")
    keys = [f"run.dir={tmp_path}/run", "slurm.setup=export KEY=hush4711"]
    claimed = check_launch(load_recipe(recipe, keys), 1).claim()
    claimed.append(events.Finished(state="failed", error="sbatch: bad line: KEY=hush4711"))
    assert RunState.read(RunDir(tmp_path / "run")).error == "sbatch: bad line: KEY=<slurm.setup[0]>"
