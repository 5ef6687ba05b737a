"""Restores in which replicas share out the reading: what they read, and what may go wrong."""

import contextlib

import pytest
import torch

from tests.benchmarks import restoring
from tests.support.runs import flip_a_byte

pytestmark = [pytest.mark.slow, pytest.mark.long]


@pytest.mark.parametrize("kind", ["trainer", "loop"])
def test_four_replicas_read_one_checkpoint_and_fetch_nothing_from_memory(tmp_path, kind):
    measured = restoring.measure(tmp_path, kind, state_bytes=2e7, rounds=1)
    assert 0.9 < measured["read_ratio"] < 1.1
    assert measured["fetched_bytes"] == 0


def trainer(*settings):
    common = ["parallel.strategy=hsdp", "parallel.shard=2", "train.eval_samples=4", *settings]
    return lambda steps: [*common, f"train.steps={steps}", "optimizer.schedule=constant"]


def script(shards):
    return lambda steps: [
        f"run.script={restoring.SCRIPT}",
        f"run.args=['--steps={steps}', '--width=32', '--shards={shards}']",
    ]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param("trainer", trainer(), id="hsdp"),
        pytest.param("trainer", trainer("recovery.scope=replica"), id="separate replicas"),
        pytest.param("loop", script(1), id="a DDP script"),
        pytest.param("loop", script(2), id="an HSDP script"),
    ],
)
def test_damage_that_one_rank_finds_and_a_death_among_the_broadcasts(tmp_path, kind, settings):
    """Step 4 is damaged, so the run goes back to step 2, and must arrive at the same step 4."""
    with contextlib.closing(restoring.new_experiment(tmp_path, kind)) as experiment:
        assert (result := experiment.run(*settings(4))).returncode == 0, result.stderr
        expected = experiment.saved_state()
        flip_a_byte(experiment.checkpoint() / "__1_0.distcp")
        experiment.plant(die_in_restore=1, **{"pause_loop_at": []} if kind == "loop" else {})
        result = experiment.run(*settings(5), "checkpoint.keep=5")
        assert result.returncode == 0, result.stdout + result.stderr
        [skipped] = experiment.events("CheckpointSkipped")
        assert skipped["reason"] == "__1_0.distcp does not match its checksum"
        status = experiment.status()
        assert [(item["cause"], item["rank"]) for item in status["recoveries"]] == [
            ("worker_died", 1)
        ]
        assert [saved["step"] for saved in status["checkpoints"]] == [2, 4, 5]
        again = experiment.saved_state(-2)
    for state in (again, expected):
        state.pop("per_rank", None)
    torch.testing.assert_close(again, expected, rtol=0, atol=0)
