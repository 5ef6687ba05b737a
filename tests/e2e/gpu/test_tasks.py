"""A task on GPUs trains as a plain CPU loop does, and its steps never stall the GPU."""

import json

import pytest
import torch

from monarch_slurm import load_recipe
from tests.support.gpus import ON_ALL_GPUS
from tests.support.runs import SMALL
from tests.train import experts

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.mark.gpu(simulate=2)
@pytest.mark.parametrize(
    ("own", "strategy"), [("adam", "fsdp"), pytest.param("none", "ddp", marks=pytest.mark.long)]
)
def test_unused_parameters_are_left_alone_without_a_wait(experiment, gpus, own, strategy):
    experiment.plant(item_at=8)
    experiment.overrides += [*experts.SETTINGS, f"task.own={own}", f"parallel.strategy={strategy}"]
    # Copying the state to the host synchronises too, on a thread and a stream of its own.
    without_saves = ["checkpoint.every_steps=null", "recovery.snapshots=false"]
    result = experiment.run(*ON_ALL_GPUS, *without_saves)
    assert result.returncode == 0, result.stdout + result.stderr
    weights, losses = experts.train_plainly(load_recipe(SMALL, experiment.overrides))
    assert experiment.losses() == pytest.approx(losses, abs=1e-3)
    torch.testing.assert_close(experiment.saved_state()["model"], weights, atol=1e-3, rtol=0)
    for rank in range(gpus.count):
        lines = (experiment.folder / f"synchronizations-{rank}").read_text().splitlines()
        assert dict(map(json.loads, lines[1:])) == {step: int(step == 8) for step in range(2, 12)}
