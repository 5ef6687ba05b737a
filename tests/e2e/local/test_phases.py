import os
import signal
import sysconfig

import pytest

from tests.support.runs import REPOSITORY, Experiment

pytestmark = pytest.mark.slow

STDLIB = sysconfig.get_path("stdlib")
COURSE = [
    "train.steps=30",
    "phases.8.global_batch=7",
    f"phases.14.mixture={{{REPOSITORY}/LICENSE: 1, '{STDLIB}/*.py': 2}}",
    "phases.21={skip_samples: 1000, global_batch: 33}",
    f"phases.24.mixture.{REPOSITORY}/LICENSE=1",
    "recovery.snapshots=false",  # so that each restart goes back across a boundary
]


def test_kills_across_phases_give_the_weights_of_an_undisturbed_run(experiment, tmp_path):
    calm = Experiment(tmp_path / "calm", *COURSE)
    try:
        assert (result := calm.run()).returncode == 0, result.stderr
    finally:
        calm.close()
    batches = [size for _, size in calm.curve("train/global_batch")]
    assert batches == [24] * 7 + [7] * 13 + [33] * 10

    experiment.plant(pause_at=[16, 26])
    process = experiment.start(*COURSE)
    for step in (16, 26):
        experiment.wait_for("CheckpointCommitted", step=step - 6)
        os.kill(experiment.paused_at(step)["workers"][1]["pid"], signal.SIGKILL)
        experiment.go_on(step)
    assert process.wait(300) == 0, experiment.output.read_text()
    assert [event["step"] for event in experiment.events("GenerationStarted")] == [0, 10, 20]
    experiment.assert_same_result_as(calm)
