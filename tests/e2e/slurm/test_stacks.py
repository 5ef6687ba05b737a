"""What must hold on each supported Python and torch. `.ci/stacks` runs it on two of them."""

import os
import random

import pytest

from tests.e2e.slurm.conftest import Cluster, SlurmExperiment
from tests.support.runs import REPOSITORY, SHAKESPEARE, TINY, Experiment

pytestmark = [pytest.mark.slow, pytest.mark.long]

# The recipe's own text is the standard library, which differs between Pythons.
TEXT = SHAKESPEARE if SHAKESPEARE.exists() else REPOSITORY / "docs/fault-tolerance.md"


@pytest.mark.slurm
def test_the_tiny_recipe_loses_a_worker_and_a_node_and_ends_bit_identical(job, tmp_path):
    # A text of few words is learnt in a fraction of the recipe's steps.
    words = random.Random(0).choices(["node", "lost", "and", "restarted"], k=20_000)
    (text := tmp_path / "words.txt").write_text(" ".join(words))
    settings = [f"data.files={text}", "model.layers=2", "train.steps=50", "train.eval_every=20"]
    settings += ["optimizer.lr=3e-3", "optimizer.warmup_steps=5", "checkpoint.every_steps=12"]
    undisturbed = SlurmExperiment(tmp_path / "undisturbed", Cluster("none"))
    undisturbed.host, undisturbed.recipe, job.recipe = [], TINY, TINY
    assert (result := undisturbed.run(*settings)).returncode == 0, result.stderr

    job.plant(pause_at=[17, 32])
    job.submit(*settings, "recovery.max_restarts=3", "cluster.spare_nodes=1")
    job.cluster.kill(job.paused_at(17)["workers"][1])
    job.go_on(17)
    job.cluster("kill", job.paused_at(32)["workers"][2]["host"])
    job.go_on(32)
    answers = [(item["cause"], item["action"]) for item in job.finish()["recoveries"]]
    assert answers == [("worker_died", "restart"), ("node_lost", "spare")]
    assert job.losses()[-1] < job.losses()[0] / 2
    job.assert_same_result_as(undisturbed)


@pytest.mark.skipif(
    not os.environ.get("OTHER_PYTHON"), reason="needs OTHER_PYTHON, with another torch"
)
def test_a_checkpoint_resumes_on_another_python_and_torch(tmp_path):
    settings = [f"data.files={TEXT}", "parallel.strategy=fsdp", "optimizer.schedule_steps=30"]
    undisturbed, moved = (Experiment(tmp_path / name, *settings) for name in "ab")
    assert undisturbed.run("train.steps=30").returncode == 0
    assert moved.run("train.steps=20").returncode == 0
    other = [os.environ["OTHER_PYTHON"], "-m", "monarch_slurm"]
    result = moved.call(*other, "resume", moved.dir, "train.steps=30")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [event["step"] for event in moved.events("GenerationStarted")] == [0, 20]
    assert moved.losses() == pytest.approx(undisturbed.losses(), abs=1e-4)
    assert moved.saved_state().keys() == undisturbed.saved_state().keys()
