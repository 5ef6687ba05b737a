"""The sender's loop, in this process, with the real MLflow and its file store."""

import math
import shutil

import pytest

from monarch_slurm.launch.checkpoints import rewind
from monarch_slurm.trackers.__main__ import send
from monarch_slurm.trackers.config import Scrubber, config_of
from monarch_slurm.trackers.identity import Identity
from monarch_slurm.trackers.rows import Row
from tests.support.trackers import mlflow_curve, mlflow_runs
from tests.trackers.runs import FakeRun, curve

ON = "logging.mlflow=exp"
pytestmark = pytest.mark.slow


def opened(run):
    from monarch_slurm.trackers.mlflow_run import MlflowRun

    config = config_of(run.recipe, Scrubber(run.recipe, {}))
    return MlflowRun(run.recipe, Identity.read(run.rundir), config)


def sent(run, wait=lambda: True):
    send(opened(run), run.rundir, run.recipe, Identity.read(run.rundir), wait)
    return run


def curves():
    return [mlflow_curve(run) for run in mlflow_runs()]


def states():
    return [(run.info.status, run.data.tags["monarch_slurm_state"]) for run in mlflow_runs()]


def test_resumes_continue_one_run_and_show_its_state_and_changed_keys():
    sent(FakeRun(ON).train(7, save=[5]).end("failed"))
    assert (curves(), states()) == ([curve(1, 7)], [("FAILED", "failed")])
    run = sent(FakeRun(ON, "train.steps=70", resumed=5).train(9, save=[9]))
    assert (curves(), states()) == ([curve(1, 8)], [("RUNNING", "recovering")])
    sent(run.end("stopped"))
    assert (curves(), states()) == ([curve(1, 9)], [("KILLED", "stopped")])
    data = mlflow_runs()[0].data
    assert (data.params["train.steps"], data.tags["latest.train.steps"]) == ("60", "70")


def test_a_step_that_a_killed_sender_sent_in_part_is_completed():
    run = FakeRun(ON).train(3, other=1).end()
    opened(run).log([Row(1, 1, {"train/loss": 1, "other": 1}), Row(2, 1, {"train/loss": 2})])
    sent(run)
    assert curves() == [curve(1, 3)]
    assert mlflow_curve(mlflow_runs()[0], "other") == [(1, 1), (2, 1), (3, 1)]


def test_a_step_whose_validation_failed_waits_for_it():
    sent(FakeRun(ON).train(25, save=[20]).end("failed"))
    assert curves() == [curve(1, 24)]


def test_any_name_and_value_of_a_metric_is_taken():
    sent(FakeRun(ON).train(1, **{"recall@5": 1, "../a//b": 2, "nan": math.nan}).end())
    assert mlflow_runs()[0].data.metrics.keys() == {"train/loss", "recall_5", "__/a/_/b", "nan"}


@pytest.mark.parametrize("how", ["rewind", "another rate"])
def test_a_replaced_history_becomes_a_whole_run_beside_the_abandoned_one(how):
    first = sent(FakeRun(ON).train(8, save=[5]).end("failed"))
    if how == "rewind":
        rewind(first.rundir, 5)
    second = sent(FakeRun(ON, *([] if how == "rewind" else ["optimizer.lr=1e-5"]), resumed=5))
    sent(second.train(9, offset=100).end())
    assert curves() == [curve(1, 8), curve(1, 5) + curve(6, 9, 100)]
    assert mlflow_runs()[1].info.run_name == "small (rewound to 5)"


def test_a_fresh_run_and_a_start_from_another_get_none_of_the_directorys_old_points():
    sent(FakeRun(ON, name="parent").train(4, save=[4]).end())
    sent(FakeRun(ON).train(6, offset=10).end("failed"))
    second = sent(FakeRun(ON))
    sent(second.train(3, offset=20).end("failed"))
    sent(FakeRun(ON, "run.start_from=parent", resumed=4).train(6, offset=30).end())
    assert curves() == [curve(1, 4), curve(1, 6, 10), curve(1, 3, 20), curve(5, 6, 30)]


def test_a_moved_directory_is_the_same_run_and_a_copy_is_another():
    sent(FakeRun(ON).train(2, save=[2]).end("stopped"))
    shutil.move("run", "moved")
    sent(FakeRun(ON, name="moved", resumed=2).train(3, save=[3]).end("stopped"))
    shutil.copytree("moved", "copy")
    sent(FakeRun(ON, name="copy", resumed=3).train(4).end())
    assert curves() == [curve(1, 3), curve(1, 4)]


def test_a_tracker_that_a_resume_turns_on_gets_the_earlier_steps():
    FakeRun().train(2, save=[2]).end("stopped")
    sent(FakeRun(ON, resumed=2).train(4).end())
    assert curves() == [curve(1, 4)]


def test_a_sender_that_outlives_its_run_sends_nothing_of_the_next():
    first = FakeRun(ON).train(3)

    def start_another():
        first.end("failed")
        FakeRun(ON).train(9, offset=10)
        return True

    sent(first, start_another)
    assert curves() == [curve(1, 2)]
