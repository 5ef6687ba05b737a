import pytest
import torch

from tests.support.reference import train_plainly
from tests.support.runs import TINY, Experiment, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "batch",
    [["train.global_batch=24"], ["train.global_batch=25", "train.micro_batch=2"]],
    ids=["even", "uneven"],
)
@pytest.mark.parametrize(
    ("strategy", "mesh"), [("ddp", (4, 1)), ("fsdp", (1, 4)), ("hsdp", (2, 2))]
)
def test_each_strategy_matches_a_plain_loop(experiment, strategy, mesh, batch):
    nodes = 2 if strategy == "hsdp" else 1
    result = experiment.run(
        f"parallel.strategy={strategy}",
        f"cluster.nodes={nodes}",
        f"cluster.procs_per_node={4 // nodes}",
        "train.steps=12",
        *batch,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    generation = experiment.events("GenerationStarted")[0]
    assert (generation["replicate"], generation["shard"]) == mesh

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


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_bf16_follows_fp32_roughly(experiment, strategy):
    assert (
        experiment.run(
            "train.steps=10", "train.precision=bf16", f"parallel.strategy={strategy}"
        ).returncode
        == 0
    )
    exact = train_plainly(experiment.dir)[1]
    assert experiment.losses() == pytest.approx(exact, abs=0.02)
    assert experiment.losses() != pytest.approx(exact, abs=1e-6)
