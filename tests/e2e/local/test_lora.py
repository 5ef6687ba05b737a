"""LoRA runs from the command line: replicas that rejoin, a rehearsal, and a base that changes."""

import os
import shutil
import signal

import pytest

from tests.models.published import FINE_TUNE
from tests.support.hf_models import save_model
from tests.support.hf_reference import load_plainly, validation_loss
from tests.support.replicas import wait_for_replicas
from tests.support.runs import Experiment, flip_a_byte, wait_until

pytest.importorskip("peft")
pytestmark = [pytest.mark.slow, pytest.mark.long]


@pytest.fixture
def run(tmp_path):
    settings = [f"model.init_from={save_model(tmp_path / 'base', 'qwen3')}", "lora.rank=4"]
    settings += ["train.global_batch=4", "train.eval_samples=null", "data.validation_fraction=1e-4"]
    made = Experiment(tmp_path, *settings, recipe=FINE_TUNE)
    yield made
    made.close()


def assert_the_export_gives_the_last_validation_loss(run):
    result = run.cli("checkpoint", "export", run.dir, run.folder / "out")
    assert result.returncode == 0, result.stderr
    exported = validation_loss(load_plainly(run.folder / "out"), run.dir)
    assert exported == pytest.approx(run.status()["validation_loss"], abs=1e-4)


@pytest.mark.parametrize("setting", ["recovery.scope=replica", "parallel.strategy=diloco"])
def test_a_replica_that_rejoins_reads_the_base_and_is_sent_the_adapters(run, setting):
    layout = ["parallel.strategy=ddp", setting, "parallel.shard=1", "parallel.sync_every=2"]
    process = run.start(*layout, "train.steps=100000", "recovery.compare_every=2")
    first = wait_for_replicas(run, 2, after=0)
    os.kill(run.status()["workers"][1]["pid"], signal.SIGKILL)
    wait_for_replicas(run, 2, after=first["generation"])
    rejoined = run.status()["step"]
    wait_until(lambda: run.status()["step"] > rejoined + 4)
    assert run.cli("stop", run.dir).returncode == 0
    assert process.wait(120) == 0, run.output.read_text()
    status = run.status()
    assert [recovery["action"] for recovery in status["recoveries"]] == ["replica"]
    assert all(".lora_" in name for name in run.saved_state()["model"])
    assert run.cli("resume", run.dir, f"train.steps={status['step'] + 1}").returncode == 0
    assert_the_export_gives_the_last_validation_loss(run)


def test_a_changed_base_ends_the_run_and_a_copy_of_the_old_one_lets_it_go_on(run):
    copy = shutil.copytree(run.folder / "base", run.folder / "copy")
    run.plant(hold_at=5)
    process = run.start("train.steps=6", "checkpoint.every_steps=2")
    victim = run.wait_until_held(4)["workers"][1]["pid"]
    flip_a_byte(run.folder / "base/model.safetensors")
    os.kill(victim, signal.SIGKILL)
    run.release()
    assert process.wait(300) == 1
    assert "model.safetensors has other content" in run.output.read_text()
    assert run.cli("checkpoint", "verify", run.dir).returncode == 0
    assert run.cli("checkpoint", "rewind", run.dir, 2).returncode == 0
    refused = run.cli("resume", run.dir)
    assert (refused.returncode, "has other content" in refused.stderr) == (2, True)
    assert run.cli("resume", run.dir, f"model.init_from={copy.name}").returncode == 0
    assert_the_export_gives_the_last_validation_loss(run)


def test_a_rehearsal_with_dropout_passes(run):
    result = run.cli("rehearse", run.recipe, *run.overrides, "lora.dropout=0.1", "cluster.nodes=2")
    assert result.returncode == 0, result.stdout + result.stderr
