"""A run whose steps are slow stops after the step that is under way, with the same result."""

import os
import signal

import pytest

from tests.support.gpus import ON_ALL_GPUS
from tests.support.runs import Experiment, wait_until

pytestmark = pytest.mark.slow

# Step 3 is granted during step 2, and a validation and a save are ordered after it.
SIX_STEPS = ["train.steps=6", "train.eval_every=3", "checkpoint.every_steps=3"]
SCRIPT = """
import pathlib, time, torch, torch.distributed as dist
from monarch_slurm import Loop

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in Loop(model=model, optimizer=optimizer).steps(6):
    pathlib.Path({folder!r}, f"began-{{step + 1}}").touch()
    model(torch.ones(4)).square().backward()
    optimizer.step()
    time.sleep(4)
"""


def ask_to_stop_in_step_2(experiment, *settings):
    experiment.plant(pause_at=[2], step_seconds=2)
    process = experiment.start(*SIX_STEPS, *settings)
    status = experiment.paused_at(2)
    process.send_signal(signal.SIGINT)
    experiment.wait_for("StopRequested")
    return process, status


def assert_stopped_at(experiment, step):
    status = experiment.status()
    assert (status["state"], status["step"], status["error"]) == ("stopped", step, None)
    assert [checkpoint["step"] for checkpoint in status["checkpoints"]] == [step]
    assert [path.name[:13] for path in experiment.dir.glob("checkpoints/*")] == [f"step-{step:08}"]


@pytest.mark.gpu(simulate=2)
def test_the_granted_steps_are_not_trained_on_gpus(experiment):
    process, _ = ask_to_stop_in_step_2(experiment, *ON_ALL_GPUS)
    experiment.go_on(2)
    process.wait(200)
    assert_stopped_at(experiment, 2)
    assert [step for step, _ in experiment.curve()] == [1, 2]


@pytest.mark.long
@pytest.mark.parametrize(
    "mode", ["parallel.strategy=fsdp", "recovery.scope=replica", "parallel.strategy=diloco"]
)
def test_a_run_that_stopped_early_resumes_with_the_same_result(experiment, tmp_path_factory, mode):
    process, _ = ask_to_stop_in_step_2(experiment, mode)
    experiment.go_on(2)
    process.wait(200)
    assert_stopped_at(experiment, 2)
    (experiment.folder / "plan.json").write_text("{}")
    undisturbed = Experiment(tmp_path_factory.mktemp("undisturbed"))
    for run in (experiment, undisturbed):
        assert run.run(*SIX_STEPS, mode).returncode == 0
    experiment.assert_same_result_as(undisturbed)


@pytest.mark.long
def test_a_replica_saves_although_another_dies_in_the_last_step(experiment):
    process, status = ask_to_stop_in_step_2(experiment, "recovery.scope=replica")
    os.kill(status["workers"][-1]["pid"], signal.SIGKILL)
    experiment.wait_for("Failed")
    experiment.go_on(2)
    process.wait(200)
    assert_stopped_at(experiment, 1)
    assert experiment.events("GenerationStarted")[-1]["source"] == "peer"


@pytest.mark.long
def test_a_scripts_loop_stops_after_the_step_under_way(experiment):
    script = experiment.folder / "slow.py"
    script.write_text(SCRIPT.format(folder=str(experiment.folder)))
    experiment.recipe = experiment.folder / "slow.yaml"
    experiment.recipe.write_text(
        f"run: {{script: {script}}}\ncluster: {{procs_per_node: 2, device: cpu}}"
    )
    process = experiment.start("checkpoint.every_steps=3")
    wait_until((experiment.folder / "began-2").exists)
    process.send_signal(signal.SIGINT)
    process.wait(200)
    assert_stopped_at(experiment, 2)
    assert not (experiment.folder / "began-3").exists()
