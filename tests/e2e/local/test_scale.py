import json
import os
import signal
import subprocess
import sys

import pytest

from monarch_slurm.recipe.parallel_dims import MAX_SAVERS
from tests.support.reference import train_plainly
from tests.support.runs import REPOSITORY

pytestmark = pytest.mark.slow


def test_more_replicas_than_share_a_copy_restore_from_memory_and_write_one_copy(experiment):
    experiment.plant(pause_at=[12])
    settings = ["cluster.procs_per_node=10", "parallel.strategy=ddp", "train.steps=14"]
    process = experiment.start(*settings, "checkpoint.every_steps=5")
    victim = experiment.paused_at(12)["workers"][9]
    experiment.wait_for("CheckpointCommitted", step=10)
    os.kill(victim["pid"], signal.SIGKILL)
    experiment.go_on(12)
    assert process.wait(300) == 0, experiment.output.read_text()
    assert [event["source"] for event in experiment.events("GenerationStarted")] == [
        "disk",
        "memory",
    ]
    assert len([*experiment.checkpoint().glob("*.distcp")]) == MAX_SAVERS
    model, losses = train_plainly(experiment.dir)[:2]
    assert experiment.losses() == pytest.approx(losses, abs=1e-4)
    assert experiment.saved_state()["model"].keys() == model.state_dict().keys()


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0, reason="a network namespace needs root")
def test_the_controller_recovers_a_fleet_of_light_agents():
    command = [sys.executable, "-m", "tests.benchmarks.scale", "--nodes=64", "--faults=1"]
    output = subprocess.check_output([*command, "--seconds=1"], cwd=REPOSITORY, timeout=400)
    assert json.loads(output)["workers"] == 512  # the benchmark itself checks how it recovered
