"""The learning-rate schedules."""

import pytest

from monarch_slurm.recipe import OptimizerSection
from monarch_slurm.train.schedule import learning_rate


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("cosine", {1: 0.1, 10: 1, 60: 0.55, 110: 0.1, 999: 0.1}),
        ("linear", {5: 0.5, 10: 1, 35: 0.775, 60: 0.55, 110: 0.1, 999: 0.1}),
        ("constant", {5: 0.5, 10: 1, 60: 1, 110: 1, 999: 1}),
        ("wsd", {5: 0.5, 11: 1, 88: 1, 99: 0.55, 110: 0.1, 999: 0.1}),
    ],
)
def test_schedules(schedule, rates):
    config = OptimizerSection(lr=1, warmup_steps=10, schedule_steps=110, schedule=schedule)
    assert {step: learning_rate(config, step) for step in rates} == pytest.approx(rates)
