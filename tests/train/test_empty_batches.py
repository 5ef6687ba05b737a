"""A step or a validation in which nothing counts has no loss, and does not report one of 0."""

import numpy as np
import pytest

from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.worker.step_loop import StepLoop
from tests.train.test_step import engine_for  # noqa: F401


def counting_nothing(read, is_empty):
    def read_and_mask(numbers):
        batch = read(numbers)
        return batch._replace(counted=np.full(batch.tokens[:, 1:].shape, not is_empty(numbers)))

    return read_and_mask


@pytest.mark.slow
def test_a_batch_without_counted_tokens_reports_no_loss(engine_for):  # noqa: F811
    engine, reports = engine_for("train.global_batch=2", "train.sample_tokens=0"), []
    samples = engine.task.samples
    samples.training = counting_nothing(samples.training, lambda numbers: numbers[0] >= 2)
    loop = StepLoop(engine, Position(), set(), None, reports.append)
    loop.train(2)
    position = loop.finish()

    first, second = (step.scalars for report in reports for step in report.steps)
    assert first["train/loss"] > 1 and "train/loss" not in second
    assert (position.step, position.loss) == (2, first["train/loss"])
    assert engine.validate()[0]["loss"] > 1
    samples.validation = counting_nothing(samples.validation, lambda _: True)
    assert engine.validate()[0] == {}
