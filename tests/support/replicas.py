"""What must hold of a run whose replicas have come and gone."""

import json
from collections import defaultdict

import pytest

from monarch_slurm.rundir import RunDir
from tests.support.reference import train_plainly
from tests.support.runs import wait_until

# It runs until it is stopped. The low rate keeps rounding from growing.
ENDLESS = ["train.steps=100000", "optimizer.lr=3e-4", "recovery.scope=replica"]
ENDLESS += ["checkpoint.every_steps=null", "recovery.max_restarts=3"]


def wait_for_replicas(run, count, after):
    """The first generation after that one with so many, once it has made a step."""

    def found():
        assert not run.events("Finished"), run.events("Finished")
        resumed = max((event["time"] for event in run.events("TrainingResumed")), default=0)
        return [
            event
            for event in run.events("GenerationStarted")
            if event["generation"] > after
            and event["replicate"] == count
            and event["time"] < resumed
        ]

    return wait_until(found)[0]


def pids_by_replica(generation):
    return dict(zip(generation["replicas"], generation["pids"], strict=True))


def stop_and_check(run):
    wait_until(lambda: RunDir(run.dir).read_progress().validation_loss)
    assert run.cli("stop", run.dir).returncode == 0
    status, noted = run.status(), defaultdict(lambda: defaultdict(list))
    assert (status["state"], status["error"], status["stragglers"]) == ("stopped", None, [])
    assert status["checkpoints"][-1]["step"] == status["step"]
    for line in sorted(map(json.loads, (run.folder / "steps").read_text().splitlines())):
        generation, step, kind, value = line
        noted[step, kind][generation] += value if kind == "samples" else [tuple(value)]
    steps = range(1, status["step"] + 1)
    for step in steps:
        samples, weights = ([*noted[step, kind].values()][-1] for kind in ("samples", "weights"))
        assert sorted(samples) == list(range(24 * (step - 1), 24 * step))
        assert len(set(weights)) == len(dict(weights)), f"the replicas differ before step {step}"
    assert [step for step, _ in run.curve()] == list(steps)
    assert [step for step, _ in run.curve("validation/loss")] == list(steps[24::25])
    assert len(run.curve("recovery/seconds")) == len(status["recoveries"])
    assert run.losses() == pytest.approx(train_plainly(run.dir, status["step"])[1], abs=1e-4)
    run.assert_nothing_left()
    return status
