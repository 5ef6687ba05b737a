"""Each layout on GPUs gives the losses of a plain CPU loop, and its steps never stall the GPU."""

import json
import random

import pytest
import torch

from tests.support.gpus import ON_ALL_GPUS, device_properties
from tests.support.reference import train_plainly

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

gpu = pytest.mark.gpu
TOLERANCES = {"fp32": 1e-3, "bf16": 0.05}
PLANTED_STEP = 8


def train_and_check(experiment, gpus, precision, *settings, steps=12, tolerance=None):
    """Returns the event that started the workers."""
    experiment.plant(item_at=PLANTED_STEP)
    # Copying the state to the host synchronises too, on a thread and a stream of its own.
    without_saves = [
        "checkpoint.every_steps=null",
        "recovery.snapshots=false",
        "train.eval_every=null",
    ]
    result = experiment.run(
        *ON_ALL_GPUS,
        *without_saves,
        f"train.precision={precision}",
        f"train.steps={steps}",
        *settings,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    (started,) = experiment.events("GenerationStarted")
    assert started["device"] == "cuda"
    expected = train_plainly(experiment.dir)[1]
    assert experiment.losses() == pytest.approx(expected, abs=tolerance or TOLERANCES[precision])
    assert experiment.texts("samples/0")
    # The first step sets things up, and its figures are read at once.
    steady = {step: int(step == PLANTED_STEP) for step in range(2, steps)}
    for rank in range(gpus.count):
        lines = (experiment.folder / f"synchronizations-{rank}").read_text().splitlines()
        assert dict(map(json.loads, lines[1:])) == steady, f"synchronisations of rank {rank}"
    return started


def layout_of(started):
    return tuple(started[name] for name in ("replicate", "shard", "tensor"))


@gpu(needs=2)
def test_ddp(experiment, gpus):
    started = train_and_check(experiment, gpus, "fp32", "parallel.strategy=ddp")
    assert layout_of(started) == (gpus.count, 1, 1)


@gpu(simulate=2)
def test_fsdp_with_accumulated_gradients(experiment, gpus):
    settings = ["parallel.strategy=fsdp", "train.micro_batch=4"]
    assert layout_of(train_and_check(experiment, gpus, "fp32", *settings)) == (1, gpus.count, 1)


@gpu(simulate=2)
def test_muon_with_samples_that_are_read_ahead(experiment, gpus):
    settings = ["optimizer.name=muon", "data.workers=2", "parallel.strategy=fsdp"]
    # With AdamW in place of Muon, the losses differ by up to 0.2.
    train_and_check(experiment, gpus, "bf16", *settings, tolerance=0.02)


@gpu(needs=4)
def test_hsdp(experiment, gpus):
    settings = ["parallel.strategy=hsdp", "parallel.shard=2"]
    started = train_and_check(experiment, gpus, "fp32", *settings)
    assert layout_of(started) == (gpus.count // 2, 2, 1)


@gpu(needs=2)
def test_tensor_parallelism_with_recomputation(experiment, gpus):
    settings = ["parallel.strategy=ddp", "parallel.tensor=2"]
    settings.append("train.activation_checkpointing=selective")
    started = train_and_check(experiment, gpus, "bf16", *settings)
    assert layout_of(started) == (gpus.count // 2, 1, 2)


@gpu(needs=4)
def test_fsdp_with_tensor_parallelism(experiment, gpus):
    if torch.version.hip and device_properties()[0]["gcnArchName"].startswith("gfx90a"):
        pytest.skip("FSDP with tensor parallelism is reported to deadlock on gfx90a")
    settings = ["parallel.strategy=fsdp", "parallel.tensor=2"]
    started = train_and_check(experiment, gpus, "bf16", *settings)
    assert layout_of(started) == (1, gpus.count // 2, 2)


def test_compiled_blocks_with_recomputation(experiment, gpus):
    settings = ["train.compile=true", "train.activation_checkpointing=selective"]
    train_and_check(experiment, gpus, "bf16", *settings)


def test_masked_documents_are_read_as_if_alone(experiment, gpus):
    """Only an earlier document tells which letter follows a dash, so a leak changes the loss."""
    letters = random.Random(0).choices("abcdefgh", k=100)
    texts = [text for letter in letters for text in [letter, "-"] * 40]
    path = experiment.folder / "documents.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    settings = [f"data.files={path}", "data.mask_documents=true", "optimizer.schedule_steps=40"]
    # On a CPU, bf16 moves these losses by up to 0.004, and leaving out the mask by 0.08.
    train_and_check(experiment, gpus, "bf16", *settings, steps=30, tolerance=0.025)
