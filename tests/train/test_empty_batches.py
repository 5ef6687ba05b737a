"""A step or a validation in which nothing counts has no loss, and does not report one of 0."""

import numpy as np
import pytest

from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.worker.step_loop import StepLoop
from tests.train.test_step import learner_for  # noqa: F401


def counting_nothing(read, is_empty):
    def read_and_mask(numbers):
        batch = read(numbers)
        return batch._replace(counted=np.full(batch.tokens[:, 1:].shape, not is_empty(numbers)))

    return read_and_mask


@pytest.mark.slow
def test_a_batch_without_counted_tokens_reports_no_loss(learner_for):  # noqa: F811
    learner, reports = learner_for("train.global_batch=2", "train.sample_tokens=0"), []
    samples = learner.task.samples
    samples.training = counting_nothing(samples.training, lambda numbers: numbers[0] >= 2)
    stepper = StepLoop(learner, Position(), set(), None, reports.append)
    stepper.train(2, lambda: None)
    position = stepper.finish()

    first, second = (step.scalars for report in reports for step in report.steps)
    assert first["train/loss"] > 1 and "train/loss" not in second
    assert (position.step, position.loss) == (2, first["train/loss"])
    assert learner.validate()[0]["loss"] > 1
    samples.validation = counting_nothing(samples.validation, lambda _: True)
    assert learner.validate()[0] == {}
