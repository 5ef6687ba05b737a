"""Runs with data readers and with Muon, through real failures."""

import os
import shutil
import signal

import psutil
import pytest
import torch

from monarch_slurm.checkpoint.manifest import Position
from tests.support.reference import train_by_diloco, train_plainly
from tests.support.replicas import ENDLESS, stop_and_check, wait_for_replicas
from tests.support.runs import REPOSITORY, Experiment, wait_until
from tests.train.test_readers import TASK, train
from tests.train.test_step import engine_for  # noqa: F401 - a fixture

pytestmark = pytest.mark.slow

MUON, READERS = "optimizer.name=muon", "data.workers=2"


def answers(experiment):
    return [(item["cause"], item["action"]) for item in experiment.status()["recoveries"]]


def test_a_killed_reader_is_reported_and_changes_nothing(experiment, engine_for):  # noqa: F811
    settings = [TASK, MUON, "train.steps=20", "train.global_batch=2", "checkpoint.every_steps=2"]
    fault = ["task.fault=kill", "task.faulty=7", f"task.once={experiment.folder}/struck"]
    result = experiment.run(*settings, *fault, READERS, "cluster.procs_per_node=1")
    assert result.returncode == 0, result.stdout + result.stderr
    (failed,) = experiment.events("Failed")
    assert "was killed by SIGKILL while reading dataset()[7]" in failed["detail"]
    assert experiment.losses() == train(engine_for(*settings), Position(), 20)
    experiment.assert_nothing_left()


@pytest.mark.long
def test_a_hung_reader_is_named_with_its_sample_and_its_stack(experiment):
    fault = ["task.fault=hang", "task.faulty=7", f"task.once={experiment.folder}/struck"]
    settings = [TASK, READERS, "train.steps=20", "train.global_batch=2", "recovery.hang_timeout=6"]
    result = experiment.run(*settings, *fault)
    assert result.returncode == 0, result.stdout + result.stderr
    (failed,) = experiment.events("Failed")
    assert failed["cause"] == "hang" and "which is reading dataset()[7]" in failed["detail"]
    assert " in hang" in experiment.cli("logs", experiment.dir, "--rank", failed["rank"]).stdout
    experiment.assert_nothing_left()


@pytest.mark.long
def test_readers_die_with_a_killed_worker_and_the_next_ones_read_frozen_code(experiment):
    code = experiment.folder / "code"
    code.mkdir()
    shutil.copy(REPOSITORY / "tests/train/reading.py", code)
    # Only a reader imports the helper, and only when it collates.
    (code / "task.py").write_text(
        "import reading\n"
        "class Lazy(reading.Reading):\n"
        "    def collate(self, samples):\n"
        "        import helper\n"
        "        return super().collate([helper.SCALE * sample for sample in samples])\n"
    )
    (code / "helper.py").write_text("SCALE = 1\n")
    settings = [f"run.task={code}/task.py:Lazy", MUON]
    undisturbed = Experiment(experiment.folder / "undisturbed", *settings)
    assert undisturbed.run().returncode == 0

    experiment.plant(hold_at=25)
    process = experiment.start(*settings, READERS)
    worker = psutil.Process(experiment.wait_until_held(saved_step=20)["workers"][1]["pid"])
    readers = worker.children()
    assert len(readers) == 2
    for reader in readers:
        named = [m.path for m in reader.memory_maps() if m.path.startswith("/dev/shm")]
        assert named == []
    (code / "helper.py").write_text("SCALE = 100\n")
    os.kill(worker.pid, signal.SIGKILL)
    wait_until(lambda: not any(reader.is_running() for reader in readers))
    experiment.release()
    assert process.wait(240) == 0
    assert answers(experiment) == [("worker_died", "restart")]
    experiment.assert_same_result_as(undisturbed)


@pytest.mark.long
def test_replicas_with_muon_and_readers_die_leave_and_join(experiment):
    experiment.plant(die_in_sum=[2, 10], die_in_vote=[5, 3])
    layout = ["cluster.procs_per_node=6", "parallel.shard=2"]
    # The reference's Muon rounds to bf16, and a low rate keeps the effect of that small.
    process = experiment.start(*ENDLESS, *layout, MUON, READERS, "optimizer.lr=2e-5")
    last = wait_for_replicas(experiment, 3, after=3)
    assert experiment.cli("replica", "leave", experiment.dir, 0).returncode == 0
    fewer = wait_for_replicas(experiment, 2, after=last["generation"])
    assert experiment.cli("replica", "join", experiment.dir, 0).returncode == 0
    wait_for_replicas(experiment, 3, after=fewer["generation"])
    stop_and_check(experiment)
    assert process.wait(60) == 0
    assert answers(experiment) == [("worker_died", "replica")] * 2


@pytest.mark.long
def test_diloco_with_muon_and_readers_matches_the_plain_algorithm_and_resumes(experiment):
    settings = ["parallel.strategy=diloco", "parallel.sync_every=4", "train.steps=14"]
    settings += ["cluster.procs_per_node=4", "parallel.shard=2", MUON]
    assert experiment.run(*settings, READERS).returncode == 0
    undisturbed = experiment.saved_state()
    assert experiment.losses() == pytest.approx(train_by_diloco(experiment.dir, 2)[1], abs=1e-3)

    shutil.rmtree(experiment.checkpoint())
    refused = experiment.run(*settings, "optimizer.name=adamw")
    assert "optimizer.name was muon and is now adamw" in refused.stderr
    assert experiment.run(*settings).returncode == 0
    torch.testing.assert_close(experiment.saved_state(), undisturbed, atol=0, rtol=0)


@pytest.mark.long
def test_a_run_with_muon_and_readers_shrinks(experiment):
    experiment.plant(hold_at=25)
    settings = ["cluster.nodes=3", "cluster.min_nodes=2", "cluster.procs_per_node=1"]
    process = experiment.start(*settings, MUON, READERS, "recovery.heartbeat_timeout=6")
    worker = psutil.Process(experiment.wait_until_held(saved_step=20)["workers"][2]["pid"])
    agents = [p for p in experiment.processes() if "monarch_slurm.agent" in p.cmdline()]
    (agent,) = {*agents} & {*worker.parents()}
    agent.kill()
    experiment.release()
    assert process.wait(240) == 0
    assert answers(experiment) == [("node_lost", "shrink")]
    assert experiment.losses() == pytest.approx(train_plainly(experiment.dir)[1], abs=1e-3)
    experiment.assert_nothing_left()


@pytest.mark.long
def test_a_task_with_muon_and_readers_rehearses(experiment):
    settings = [TASK, MUON, READERS, "cluster.nodes=2", "cluster.procs_per_node=1"]
    settings += ["cluster.spare_nodes=1", "recovery.heartbeat_timeout=6"]
    result = experiment.cli("rehearse", experiment.recipe, *experiment.overrides, *settings)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.long
def test_readers_that_are_slow_on_all_ranks_make_no_straggler(experiment):
    settings = [TASK, "data.workers=1", "task.seconds=0.02", "train.global_batch=10"]
    result = experiment.run(*settings, "train.steps=200", "train.eval_every=null")
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(experiment.curve("performance/slowest_rank_ratio")) > 5
    assert experiment.status()["stragglers"] == []
