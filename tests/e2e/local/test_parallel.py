import os
import signal

import pytest
import torch

from tests.support.reference import train_plainly
from tests.support.runs import TINY, Experiment, wait_until

pytestmark = pytest.mark.slow


def test_all_three_dimensions_match_a_plain_loop_through_a_kill(experiment):
    experiment.plant(hold_at=8)
    process = experiment.start(
        "parallel.strategy=hsdp",
        "parallel.tensor=2",
        "cluster.nodes=2",
        "cluster.procs_per_node=4",
        "train.steps=12",
        "train.global_batch=25",
        "checkpoint.every_steps=5",
        "train.prompts=[def, '<b>*x*</b>']",
    )
    os.kill(experiment.wait_until_held(5)["workers"][3]["pid"], signal.SIGKILL)
    experiment.release()
    assert process.wait(300) == 0, experiment.output.read_text()
    generation = experiment.events("GenerationStarted")[1]
    assert [generation[key] for key in ("replicate", "shard", "tensor", "source")] == [
        2,
        2,
        2,
        "memory",
    ]
    assert experiment.texts("samples/1")[0].startswith("    <b>*x*</b>")
    whole, each = (
        experiment.curve(f"performance/tokens_per_second{end}") for end in ("", "_per_device")
    )
    assert whole[0][1] == pytest.approx(8 * each[0][1])

    model, losses, norms, validation = train_plainly(experiment.dir)
    assert max(norms) > 1, "clipping must have been exercised"
    assert experiment.losses() == pytest.approx(losses, abs=1e-5)
    assert [norm for _, norm in experiment.curve("train/grad_norm")] == pytest.approx(
        norms, rel=1e-4
    )
    assert experiment.curve("validation/loss") == [(12, pytest.approx(validation, abs=1e-5))]
    torch.testing.assert_close(
        experiment.saved_state()["model"], model.state_dict(), atol=1e-4, rtol=0
    )


@pytest.mark.long
def test_tiny_stopped_on_four_workers_resumes_on_three_and_then_one(tmp_path):
    undisturbed = Experiment(tmp_path / "undisturbed", "cluster.device=cpu", recipe=TINY)
    assert undisturbed.run("cluster.procs_per_node=4").returncode == 0

    resized = Experiment(tmp_path / "resized", "cluster.device=cpu", recipe=TINY)
    for workers, step in ((4, 50), (3, 100)):
        process = resized.start(f"cluster.procs_per_node={workers}")
        wait_until(lambda: len(resized.events("Launched")) > len(resized.events("Finished")))
        resized.wait_for("CheckpointCommitted", step=step)
        assert resized.cli("stop", resized.dir).returncode == 0
        assert process.wait(60) == 0
        assert resized.status()["state"] == "stopped"
    assert resized.run("cluster.procs_per_node=1", "cluster.threads_per_proc=1").returncode == 0

    assert [event["shard"] for event in resized.events("GenerationStarted")] == [4, 3, 1]
    assert [step for step, _ in resized.curve()] == list(range(1, 201))
    assert resized.losses() == pytest.approx(undisturbed.losses(), abs=1e-4)
    assert resized.losses()[-1] < 2.5


def test_a_longer_run_at_another_layout_keeps_its_schedule(experiment):
    assert experiment.run("train.steps=10", "parallel.strategy=ddp").returncode == 0
    assert (
        experiment.run(
            "train.steps=20", "cluster.procs_per_node=3", "train.micro_batch=3"
        ).returncode
        == 0
    )
    rates = dict(experiment.curve("train/learning_rate"))
    assert rates[10] == rates[20] == pytest.approx(3e-4)
    assert experiment.losses() == pytest.approx(train_plainly(experiment.dir)[1], abs=1e-5)
