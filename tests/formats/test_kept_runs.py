"""Run directories that releases have written, which every later release must open and resume.

Never write one anew. For a new format, add another: train recipe.yaml under a neutral path and
host name, stop it, and leave out `control/reserve` and `control/agents`.
"""

import json
import shutil
from pathlib import Path

import pytest

from monarch_slurm.cli import main

HERE = Path(__file__).parent
STOPPED_AT = {"0.1.0": 4, "0.2.0": 7}


def test_each_kept_run_is_tested():
    assert {path.parent.name for path in HERE.glob("*/journal")} == STOPPED_AT.keys()


@pytest.mark.parametrize(("release", "step"), STOPPED_AT.items())
def test_it_opens(tmp_path, capsys, release, step):
    def said(*words):
        assert main([*map(str, words)]) == 0
        return capsys.readouterr().out

    run = shutil.copytree(HERE / release, tmp_path / "run")
    checkpoint = run / f"checkpoints/step-{step:08d}-gen-1"
    status = json.loads(said("status", run, "--json"))
    assert (status["state"], status["step"], status["steps"]) == ("stopped", step, 1000)
    assert status["loss"] == json.loads((HERE / release / "progress.json").read_text())["loss"]
    assert status["checkpoints"] == [{"step": step, "path": str(checkpoint)}]
    assert said("checkpoint", "verify", run).split() == ["ok", str(checkpoint)]
    (listed,) = json.loads(said("list", tmp_path, "--json"))["runs"]
    assert (listed["state"], listed["step"]) == ("stopped", step)
    said("report", run)
    assert "stopped" in (run / "report.html").read_text()
    story = said("logs", run)
    assert f"Saved step {step}" in story
    if release != "0.1.0":
        assert "global batch 100" in story
        assert "(milestone)" in said("checkpoint", "list", run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "samples", "kept"),
    [("0.1.0", 6 * 96, [6]), pytest.param("0.2.0", 96 + 8 * 100, [7, 9], marks=pytest.mark.long)],
)
def test_it_resumes(experiment, release, samples, kept):
    shutil.copytree(HERE / release, experiment.dir)
    step, before = STOPPED_AT[release], experiment.losses()
    changes = [f"data.files={HERE / 'text.txt'}", f"train.steps={step + 2}"]
    result = experiment.cli("resume", experiment.dir, *changes)
    assert result.returncode == 0, result.stdout + result.stderr

    status = experiment.status()
    assert (status["state"], status["step"]) == ("completed", step + 2)
    assert [saved["step"] for saved in status["checkpoints"]] == kept
    assert [started["step"] for started in experiment.events("GenerationStarted")] == [0, step]
    manifest = json.loads((experiment.checkpoint() / "manifest.json").read_text())
    assert manifest["position"]["samples"] == samples
    *earlier, first, second = experiment.losses()
    assert earlier == before
    assert second < first < before[-1]  # the weights were loaded: fresh ones would begin higher
