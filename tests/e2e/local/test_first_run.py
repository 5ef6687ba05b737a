"""One short run from start to end, quick enough for daily use, and what it leaves behind."""

import subprocess
import sys

import pytest


def test_a_run_trains_saves_and_reports(experiment):
    result = experiment.run("train.steps=42", "train.log_every=4")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "step 42/42" in result.stdout
    assert f"monarch-slurm tensorboard {experiment.dir}" in result.stdout
    status = experiment.status()
    assert (status["state"], status["step"], status["error"]) == ("completed", 42, None)
    assert status["loss"] == pytest.approx(experiment.losses()[-1])
    assert status["loss"] < 4
    assert 0 < status["goodput"] < 1
    assert [saved["step"] for saved in status["checkpoints"]] == [30, 40, 42]
    assert [step for step, _ in experiment.curve("validation/loss")] == [25, 42]
    for tag in [
        "train/learning_rate",
        "train/grad_norm",
        "performance/tokens_per_second",
        "performance/step_time",
        "performance/memory_gib",
    ]:
        assert [step for step, value in experiment.curve(tag) if value > 0] == [
            *range(4, 41, 4),
            42,
        ]
    assert "42 of 42" in experiment.cli("status", experiment.dir).stdout
    assert "step-00000042" in experiment.cli("checkpoint", "list", experiment.dir).stdout
    assert "rank 1 of 2" in experiment.cli("logs", experiment.dir, "--rank", "1").stdout
    assert "Run completed." in experiment.cli("logs", experiment.dir).stdout
    assert not [path for path in experiment.dir.glob("logs/[ac]*.log") if path.read_text()]
    experiment.assert_nothing_left()

    for command in (["status"], ["logs"], ["checkpoint", "verify"]):
        traced = [
            sys.executable,
            "-X",
            "importtime",
            "-m",
            "monarch_slurm",
            *command,
            experiment.dir,
        ]
        assert (
            " torch"
            not in subprocess.run(traced, capture_output=True, text=True, check=True).stderr
        )
