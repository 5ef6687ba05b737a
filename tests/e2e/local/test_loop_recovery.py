"""What a `Loop` adds to a script's recovery: snapshots, shrinking, and spares for slow ranks."""

import os
import signal

import psutil
import pytest
import torch

from tests.support.script_faults import LOOP_SCRIPT, run_undisturbed, use_script, weights_of

pytestmark = pytest.mark.slow


def answers(experiment):
    return [(item["cause"], item["action"]) for item in experiment.status()["recoveries"]]


def sources(experiment):
    return [started["source"] for started in experiment.events("LoopStarted")]


def agent_of(worker):
    return next(p for p in psutil.Process(worker["pid"]).parents() if "agent" in p.cmdline()[3])


@pytest.mark.long
def test_a_resizable_loop_shrinks_from_memory_and_trains_on_the_same_batches(experiment):
    args = [LOOP_SCRIPT, "--fsdp", "--resizable"]
    calm = run_undisturbed(experiment.folder / "undisturbed", *args)
    use_script(experiment, *args).plant(pause_loop_at=[20], step_seconds=0.05)
    process = experiment.start("cluster.nodes=3", "cluster.min_nodes=2")
    agent_of(experiment.paused_at(20)["workers"][2]).kill()
    experiment.wait_for("Restarted")
    experiment.go_on(20)
    assert process.wait(200) == 0, experiment.output.read_text()
    assert answers(experiment) == [("node_lost", "shrink")]
    assert sources(experiment) == ["disk", "memory"]
    torch.testing.assert_close(weights_of(experiment), weights_of(calm), rtol=0, atol=1e-4)


@pytest.mark.long
def test_a_loop_that_is_not_resizable_is_refused_the_right_to_shrink(experiment):
    result = use_script(experiment, LOOP_SCRIPT).run("cluster.min_nodes=1")
    assert result.returncode == 1
    assert "resizable=True" in experiment.status()["error"]
    assert not experiment.events("Restarted")


@pytest.mark.long
@pytest.mark.parametrize("args", [[], ["--fsdp"]], ids=["ddp", "fsdp"])
def test_a_spare_replaces_the_node_of_a_slow_rank(experiment, args):
    use_script(experiment, LOOP_SCRIPT, "--slow-rank=1", *args, steps=1000)
    result = experiment.run("cluster.spare_nodes=1")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [slow["rank"] for slow in experiment.events("StragglerFound")] == [1]
    assert answers(experiment) == [("straggler", "spare")]
    assert [step for step, _ in experiment.curve()] == list(range(1, 1001))


@pytest.mark.long
def test_a_worker_that_dies_during_a_stop_is_restarted_to_save_its_snapshot(experiment):
    use_script(experiment, LOOP_SCRIPT).plant(pause_loop_at=[20], step_seconds=0.05)
    process = experiment.start("cluster.nodes=1")
    worker = experiment.paused_at(20)["workers"][0]
    process.send_signal(signal.SIGINT)
    experiment.wait_for("StopRequested")
    os.kill(worker["pid"], signal.SIGKILL)
    experiment.wait_for("Restarted")
    experiment.go_on(20)
    assert process.wait(200) == 0
    status = experiment.status()
    assert (status["state"], status["error"]) == ("stopped", None)
    assert sources(experiment) == ["disk", "memory"]
    assert status["checkpoints"][-1]["step"] == experiment.events("LoopStarted")[1]["step"] > 0


def test_a_loop_that_finishes_early_saves_that_step_and_no_later_one(experiment):
    use_script(experiment, LOOP_SCRIPT, "--finish-at=17")
    result = experiment.run("cluster.nodes=1", "checkpoint.every_steps=10")
    assert result.returncode == 0, result.stdout + result.stderr
    status = experiment.status()
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [10, 17]
    assert (status["state"], status["step"]) == ("completed", 17)
    torch.testing.assert_close(
        experiment.saved_state()["model"], weights_of(experiment), rtol=0, atol=0
    )
