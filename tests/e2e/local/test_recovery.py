import os
import shutil
import signal

import psutil
import pytest
import torch

from tests.support.disks import fill, mounted_tmpfs
from tests.support.runs import flip_a_byte, wait_until

pytestmark = pytest.mark.slow

ONE_WORKER = "cluster.procs_per_node=1"


def test_a_local_run_listens_on_loopback_and_survives_the_loss_of_its_head(experiment):
    experiment.plant(hold_at=25)
    process = experiment.start("cluster.nodes=2", ONE_WORKER)
    status = experiment.wait_until_held(20)
    listening = {
        connection.laddr.ip
        for own in experiment.processes()
        for connection in own.net_connections()
        if connection.status == "LISTEN"
    }
    assert listening == {"127.0.0.1"}
    psutil.Process(status["controller"]["pid"]).parent().kill()
    experiment.release()
    assert process.wait(200) == 0
    [recovery] = experiment.status()["recoveries"]
    assert (recovery["cause"], recovery["action"]) == ("controller_lost", "requeue")
    assert [step for step, _ in experiment.curve()] == list(range(1, 61))
    experiment.assert_nothing_left()


def test_nothing_outlives_a_killed_run_and_the_same_command_resumes(experiment):
    experiment.plant(hold_at=25)
    process = experiment.start(ONE_WORKER)
    status = experiment.wait_until_held(20)
    rival = experiment.run()
    assert rival.returncode == 2
    assert f"in use by process {process.pid}" in rival.stderr

    os.kill(status["workers"][0]["pid"], signal.SIGSTOP)
    process.kill()
    process.wait()
    experiment.assert_nothing_left()
    assert (experiment.status()["state"], experiment.status()["workers"]) == ("silent", [])
    experiment.release()
    assert "train from step 20" in experiment.run(ONE_WORKER).stdout
    assert experiment.status()["state"] == "completed"


def test_ctrl_c_saves_and_cancel_does_not(experiment):
    endless = [ONE_WORKER, "train.steps=1000000", "checkpoint.every_steps=null"]
    process = experiment.start(*endless)
    experiment.wait_for("TrainingResumed")
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    stopped = experiment.status()
    assert stopped["state"] == "stopped"
    assert [saved["step"] for saved in stopped["checkpoints"]] == [stopped["step"]]

    process = experiment.start(*endless)
    wait_until(lambda: len(experiment.events("TrainingResumed")) == 2)
    assert experiment.cli("cancel", experiment.dir).returncode == 0
    assert process.wait(60) == 1
    assert experiment.status()["state"] == "cancelled"
    assert experiment.status()["checkpoints"] == stopped["checkpoints"]
    experiment.assert_nothing_left()


def test_saves_follow_the_clock_too(experiment):
    process = experiment.start(
        ONE_WORKER,
        "train.steps=1000000",
        "checkpoint.every_steps=null",
        "checkpoint.every_seconds=1",
        "checkpoint.keep=2",
    )
    wait_until(lambda: len(experiment.events("CheckpointCommitted")) >= 3)
    process.terminate()
    assert process.wait(60) == 0
    assert len(experiment.status()["checkpoints"]) == 2


def test_a_non_finite_loss_reaches_no_checkpoint(experiment):
    experiment.plant(nan_at=20)
    assert experiment.run().returncode == 1
    status = experiment.status()
    assert "Step 20 gave a loss of nan" in status["error"]
    assert len(status["recoveries"]) == 1
    assert [saved["step"] for saved in status["checkpoints"]] == [10]
    assert all(
        torch.isfinite(weight).all() for weight in experiment.saved_state()["model"].values()
    )


def test_a_run_whose_checkpoints_are_all_damaged_or_gone_never_starts_from_zero(experiment):
    assert experiment.run(ONE_WORKER, "train.steps=30").returncode == 0
    assert experiment.cli("checkpoint", "verify", experiment.dir).returncode == 0
    flip_a_byte(experiment.checkpoint(0) / "manifest.json")
    flip_a_byte(experiment.checkpoint(1) / ".metadata")
    os.truncate(experiment.checkpoint(2) / "__0_0.distcp", 100)
    verified = experiment.cli("checkpoint", "verify", experiment.dir)
    assert (verified.returncode, verified.stdout.count("DAMAGED")) == (1, 3)

    assert experiment.run(ONE_WORKER).returncode == 1
    status = experiment.status()
    assert "No checkpoint verifies" in status["error"]
    assert "__0_0.distcp has 100 bytes" in status["error"]
    assert len(status["checkpoints"]) == 3

    shutil.rmtree(experiment.dir / "checkpoints")
    assert experiment.run(ONE_WORKER).returncode == 1
    assert "are gone" in experiment.status()["error"]
    assert len(experiment.events("GenerationStarted")) == 1


@pytest.fixture
def small_disk(experiment):
    with mounted_tmpfs(experiment.dir):
        yield


def test_a_full_disk_costs_no_earlier_checkpoint(experiment, small_disk):
    experiment.plant(hold_at=15)
    process = experiment.start(ONE_WORKER, "checkpoint.keep=1")
    experiment.wait_until_held(10)
    filler = fill(experiment.dir)
    experiment.release()
    assert process.wait(100) == 1
    status = experiment.status()
    assert status["state"] == "failed"
    assert "No space left on device" in status["error"]
    assert experiment.checkpoint().name.startswith("step-00000010")
    assert experiment.cli("checkpoint", "verify", experiment.dir).returncode == 0

    fill(experiment.dir)
    refused = experiment.cli("resume", experiment.dir)
    assert refused.returncode == 2
    assert "Free some space" in refused.stderr
    assert "another run.dir" not in refused.stderr + status["error"]

    filler.unlink()
    assert experiment.run(ONE_WORKER).returncode == 0
    assert [step for step, _ in experiment.curve()] == list(range(1, 61))


def test_a_run_trains_and_recovers_with_its_logs_curves_and_output_on_a_full_disk(experiment):
    with mounted_tmpfs(experiment.folder / "disk") as disk:
        experiment.dir.mkdir()
        (disk / "logs").mkdir()
        (experiment.dir / "logs").symlink_to(disk / "logs")
        (experiment.dir / "tensorboard").symlink_to(disk / "absent")
        (disk / "logs/controller.log").mkdir()  # so it cannot even be opened
        experiment.output = disk / "output.txt"
        fill(disk)
        experiment.plant(hold_at=15)
        process = experiment.start(ONE_WORKER)
        [worker] = experiment.wait_until_held(10)["workers"]
        os.kill(worker["pid"], signal.SIGKILL)
        experiment.wait_for("Restarted")
        experiment.release()
        assert process.wait(100) == 0
        status = experiment.status()
        assert (status["state"], status["step"], status["crashes"]) == ("completed", 60, [])
        assert [recovery["cause"] for recovery in status["recoveries"]] == ["worker_died"]
        assert not experiment.events("CheckpointFailed")
        assert (
            "TensorBoard's files cannot be written" in experiment.cli("logs", experiment.dir).stdout
        )
        assert experiment.cli("report", experiment.dir).returncode == 0
