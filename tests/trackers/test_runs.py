"""Real runs, whose processes are killed, log to a W&B server on loopback and to MLflow."""

import os
import signal
import sys

import pytest

from tests.support.runs import wait_until
from tests.support.trackers import WANDB_KEY, mlflow_curve, mlflow_runs

BOTH = ("logging.wandb=team/proj", "logging.mlflow=exp")
pytestmark = pytest.mark.slow


def test_one_run_has_each_step_once_after_a_worker_and_the_controller_are_killed(
    experiment, server, tmp_path
):
    (tmp_path / "config-defaults.yaml").write_text("private:\n  value: not-for-upload\n")
    # Steps are reported a grant at a time. At this pace a grant has two steps at most.
    experiment.plant(pause_at=[17, 37], step_seconds=0.2)
    launcher = experiment.start(*BOTH, "recovery.snapshots=false", "env.HF_TOKEN=hf_s3cr3t")
    status = experiment.paused_at(17)
    wait_until(lambda: (runs := mlflow_runs()) and len(mlflow_curve(runs[0])) > 12)
    os.kill(status["workers"][0]["pid"], signal.SIGKILL)
    experiment.go_on(17)
    status = experiment.paused_at(37)
    wait_until(lambda: len(mlflow_curve(mlflow_runs()[0])) > 32 and server.runs)
    os.kill(status["controller"]["pid"], signal.SIGKILL)
    experiment.go_on(37)
    assert launcher.wait(240) == 0

    output = experiment.output.read_text()
    assert "Cannot log" not in output
    assert output.count("Logging to W&B: ") == output.count("Logging to MLflow: ") == 1
    recoveries = experiment.status()["recoveries"]
    assert [recovery["steps_lost"] > 0 for recovery in recoveries] == [True, True]
    (mlflow_run,) = mlflow_runs()
    for tag in ("train/loss", "validation/loss"):
        assert server.run.curve(tag) == mlflow_curve(mlflow_run, tag) == experiment.curve(tag)
    assert [step for step, _ in server.run.curve()] == [*range(1, 61)]
    assert server.run.curve("recovery/count")[-1][1] == 2
    assert (server.run.state, mlflow_run.info.status) == ("finished", "FINISHED")
    assert (server.run.fields["entity"], server.run.fields["project"]) == ("team", "proj")
    assert server.run.config["train.steps"] == 60
    assert mlflow_run.data.params["env.HF_TOKEN"] == "<env.HF_TOKEN>"

    uploaded = repr(server.requests) + repr(mlflow_run)
    for private in ("hf_s3cr3t", "not-for-upload", sys.executable, "wandb-metadata", "output.log"):
        assert private not in uploaded
    files = [path for path in experiment.dir.rglob("*") if path.is_file()]
    assert [path for path in files if WANDB_KEY.encode() in path.read_bytes()] == []
    experiment.assert_nothing_left()


SCRIPT = """
import torch
from monarch_slurm import Loop

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
loop = Loop(model=torch.nn.Linear(2, 2))
for step in loop.steps(12):
    loop.log(loss=1 / (step + 1))
"""


@pytest.mark.long
def test_a_scripts_loop_is_followed_from_outside_while_its_job_is_offline(
    experiment, server, tmp_path
):
    (tmp_path / "train.py").write_text(SCRIPT)
    launcher = experiment.start("run.script=train.py", BOTH[0], "env.WANDB_MODE=offline")
    experiment.wait_for("JobStarted")
    followed = experiment.cli("sync", experiment.dir, "--follow")
    assert (followed.returncode, launcher.wait(240)) == (0, 0), followed.stderr
    assert "W&B is offline" in experiment.output.read_text()
    assert len(server.run.curve()) == 12
    assert (server.run.curve(), server.run.state) == (experiment.curve(), "finished")
    experiment.assert_nothing_left()


@pytest.mark.long
def test_a_run_completes_and_exits_while_both_servers_hang(experiment, server):
    server.is_answering.clear()
    result = experiment.run(*BOTH, f"env.MLFLOW_TRACKING_URI={server.url}")
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("Cannot log to W&B") == 1
    assert result.stdout.count("Cannot log to MLflow") == 1
    assert len(experiment.curve()) == 60
    experiment.assert_nothing_left()
