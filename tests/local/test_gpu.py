import os
import signal

import pytest
import torch

from tests.support.reference import train_plainly
from tests.support.runs import REPOSITORY, Experiment

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

ON_ALL_GPUS = ["cluster.device=gpu", "cluster.procs_per_node=auto"]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_gpus_match_a_plain_cpu_loop(experiment, strategy):
    result = experiment.run(
        *ON_ALL_GPUS, "train.precision=fp32", "train.steps=12", f"parallel.strategy={strategy}"
    )
    assert result.returncode == 0, result.stdout
    assert experiment.events("GenerationStarted")[0]["device"] == "cuda"
    assert experiment.losses() == pytest.approx(train_plainly(experiment.dir)[1], abs=1e-3)


def test_a_deterministic_run_resumes_bit_for_bit(tmp_path):
    settings = [*ON_ALL_GPUS, "train.deterministic=true", "optimizer.schedule_steps=60"]
    undisturbed, resumed = (Experiment(tmp_path / name, *settings) for name in "ab")
    assert undisturbed.run().returncode == 0
    assert resumed.run("train.steps=25").returncode == 0
    assert resumed.run().returncode == 0
    resumed.assert_same_result_as(undisturbed)


def test_a_rehearsal_on_gpus(experiment):
    settings = ["cluster.device=gpu", "cluster.procs_per_node=auto", "train.deterministic=true"]
    result = experiment.cli("rehearse", experiment.recipe, *experiment.overrides, *settings)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_handle_to_device_memory():
    from monarch_slurm.rdma import RDMABuffer

    owned, copy = torch.arange(9.0, device="cuda"), torch.zeros(9, device="cuda")
    handle = RDMABuffer(owned)
    handle.write_from(-torch.ones(2, device="cuda")).get(60)
    handle.read_into(copy).get(60)
    assert copy.tolist() == owned.tolist() == [-1, -1, *range(2, 9)]


@pytest.mark.parametrize(
    "more", ["train.compile=true", "data.mask_documents=true", "parallel.tensor=2"]
)
def test_bf16_on_gpus_follows_fp32(experiment, more):
    if "tensor" in more and torch.cuda.device_count() % 2:
        pytest.skip("needs an even number of GPUs")
    settings = ["train.steps=12", "train.activation_checkpointing=selective", more]
    assert (result := experiment.run(*ON_ALL_GPUS, *settings)).returncode == 0, result.stdout
    assert experiment.losses() == pytest.approx(train_plainly(experiment.dir)[1], abs=0.05)
    assert experiment.texts("samples/0")


def test_a_task_with_dropout_and_batch_norm_rehearses_on_gpus(experiment):
    settings = [
        *ON_ALL_GPUS,
        f"run.task={REPOSITORY}/recipes/examples/shapes.py:Shapes",
        "train.deterministic=true",
    ]
    result = experiment.cli("rehearse", experiment.recipe, *experiment.overrides, *settings)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("mode", ["recovery.scope=replica", "parallel.strategy=diloco"])
def test_replicas_leave_a_blocked_collective_on_gpus(experiment, mode):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    experiment.plant(hold_at=15)
    process = experiment.start(*ON_ALL_GPUS, mode, "recovery.hang_timeout=120")
    os.kill(experiment.wait_until_held(10)["workers"][1]["pid"], signal.SIGKILL)
    experiment.release()
    assert process.wait(400) == 0
    assert [item["action"] for item in experiment.status()["recoveries"]] == ["replica"]
