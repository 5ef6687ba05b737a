"""What a launch refuses, and what it only remarks on."""

import pytest

from monarch_slurm import InputError, Recipe, load_recipe
from monarch_slurm.cli import main
from monarch_slurm.launch.submit import launcher_command
from monarch_slurm.recipe import SlurmSection
from tests.support.launches import check, stopped
from tests.support.runs import SMALL

pytestmark = pytest.mark.usefixtures("elsewhere")


def test_a_launch_names_the_future_phase_that_it_drops(capsys):
    stopped("run", "phases.11.skip_samples=64")
    check("run", "phases.11.skip_samples=32")
    assert "dropped" not in capsys.readouterr().err
    check("run")
    assert "phase of step 11 (skip 64 samples) is dropped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "note"),
    [
        ("run.name=same", "optimizer.lr was 0.0005 and is now 0.003"),
        ("run.name=same", "checkpoint.keep_every was 10 and is now null"),
        ("run.start_from=other", "run.start_from is ignored"),
        ("phases.999.skip_samples=1", "the phase of step 999 lies beyond train.steps"),
        ('run.hook=echo "hi', "run.hook is not valid shell"),
    ],
)
def test_a_launch_says_what_was_probably_not_meant(override, note, capsys):
    stopped("run", "optimizer.lr=5e-4", "checkpoint.keep_every=10")
    assert note not in capsys.readouterr().err
    check("run", "optimizer.lr=3e-3", override)
    assert note in capsys.readouterr().err


def test_a_resume_may_change_the_validation_files_but_not_what_is_trained_on(tmp_path, capsys):
    (tmp_path / "one.txt").write_text("one text to validate on")
    (tmp_path / "two.txt").write_text("another text to validate on")
    stopped("files", "data.validation_files=one.txt")
    check("files", "data.validation_files=one.txt", "data.validation_fraction=0.5")
    assert "has changed" not in capsys.readouterr().err
    for change in ("data.validation_files=two.txt", "data.validation_fraction=0"):
        check("files", change)
        assert "data.validation_files has changed" in capsys.readouterr().err
    stopped("fraction")
    for run, overrides in (("files", []), ("fraction", ["data.validation_files=one.txt"])):
        with pytest.raises(InputError, match="of the training data is held out instead of"):
            check(run, *overrides)
    with pytest.raises(InputError, match=r"data\.validation_fraction was 0\.\d+ and is now 0\.5"):
        check("fraction", "data.validation_fraction=0.5")


def test_a_single_run_does_not_take_the_folder_of_a_sweep(tmp_path):
    stopped("sweep/lr-1")
    (tmp_path / "sweep/slurm").mkdir()
    with pytest.raises(InputError, match="holds a sweep"):
        check("sweep")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["status", "nowhere"], "it does not exist"),
        (["submit", SMALL, "--dry-run", "run.after=sweep"], "is a folder of runs"),
        (["submit", SMALL, "--dry-run", "optimizer.lr=1,2"], "`monarch-slurm sweep`"),
        (["submit", SMALL, "--dry-run", "slurm.extra.parsable=true"], "the job's id"),
    ],
)
def test_a_usual_slip_is_named(words, complaint, capsys):
    stopped("sweep/lr-1")
    assert main([*map(str, words)]) == 2
    assert complaint in capsys.readouterr().err


def test_a_site_file_may_have_every_line_commented_out(tmp_path, monkeypatch):
    without = load_recipe(SMALL)
    (site := tmp_path / "site.yaml").write_text("# slurm: {account: old}\n")
    monkeypatch.setenv("MONARCH_SLURM_SITE", str(site))
    assert load_recipe(SMALL) == without


def test_the_launcher_runs_outside_the_container():
    assert launcher_command(Recipe(slurm=SlurmSection(python="/own")))[0] == "/own"
    assert launcher_command(Recipe(slurm=SlurmSection(python="/own", container="a")))[0] != "/own"
