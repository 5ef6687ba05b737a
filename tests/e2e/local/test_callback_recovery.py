"""On several workers, a script with `RecoveryCallback` and a fault equals one without either."""

import os
import signal

import pytest
import torch

from tests.support.examples import check_example, example
from tests.support.script_faults import (
    LIGHTNING_SCRIPT,
    TRAINER_SCRIPT,
    run_undisturbed,
    use_script,
    weights_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.long]


@pytest.mark.parametrize("args", [[], ["--fsdp"]], ids=["ddp", "fsdp"])
@pytest.mark.parametrize("script", [TRAINER_SCRIPT, LIGHTNING_SCRIPT], ids=lambda path: path.stem)
def test_a_killed_script_ends_as_it_does_without_the_callback(experiment, script, args):
    plain = run_undisturbed(
        experiment.folder / "plain", script, *args, "--without-callback", steps=30
    )
    use_script(experiment, script, *args, steps=30).plant(pause_loop_at=[20], step_seconds=0.1)
    process = experiment.start()
    os.kill(experiment.paused_at(20)["workers"][1]["pid"], signal.SIGKILL)
    experiment.wait_for("Restarted")
    experiment.go_on(20)
    assert process.wait(300) == 0, experiment.output.read_text()
    _, resumed = experiment.events("LoopStarted")
    assert resumed["source"] == "memory" and resumed["step"] > 0
    torch.testing.assert_close(weights_of(experiment), weights_of(plain), rtol=0, atol=0)
    assert [step for step, _ in experiment.curve()] == [*range(1, 31)]
    experiment.assert_nothing_left()


def test_the_lightning_example_learns(experiment):
    result = example(experiment, "lightning_fit").run()
    assert result.returncode == 0, result.stdout + result.stderr
    check_example(experiment, "lightning_fit")
