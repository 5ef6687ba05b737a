from dataclasses import replace

import pytest

from monarch_slurm import load_recipe
from monarch_slurm.doctor import login_checks
from monarch_slurm.doctor.login_checks import check_job_keys, judge_room
from tests.doctor.synthetic import faults
from tests.support.runs import REPOSITORY, TINY


def test_checkpoints_need_room_for_one_more_than_is_kept(tracer):
    settings = ["checkpoint.keep=3", "model.vocab_size=128256"]
    recipe = load_recipe(REPOSITORY / "recipes/llama3_8b.yaml", settings)
    recipe = replace(recipe, checkpoint=replace(recipe.checkpoint, keep_every=None))
    size = 12 * 8_030_261_248
    assert judge_room(recipe, 4 * size, 0).level == "ok"
    assert judge_room(recipe, 4 * size - 1, 0).level == "broken"
    assert judge_room(recipe, size, 3).level == "ok"
    assert judge_room(recipe, size - 1, 9).level == "broken"


@pytest.mark.parametrize(
    ("options", "fields", "expected"),
    [
        ({}, {}, []),
        ({"time": "2-0"}, {}, [("broken", "partition")]),
        ({"time": "infinite"}, {}, [("broken", "partition")]),
        ({"time": "2-0", "qos": "long"}, {}, [("warning", "partition")]),
        ({"nodes": "33"}, {}, [("broken", "partition")]),
        ({"partition": "gpu,typo"}, {}, [("broken", "partition")]),
        ({}, {"State": "DOWN"}, [("warning", "partition")]),
        ({}, {"PreemptMode": "REQUEUE", "GraceTime": "10"}, [("warning", "grace")]),
        ({}, {"PreemptMode": "REQUEUE", "GraceTime": "90"}, [("warning", "grace")]),
        ({}, {"PreemptMode": "REQUEUE", "GraceTime": "120"}, []),
        ({}, {"PreemptMode": "CANCEL"}, [("warning", "grace")]),
        ({"requeue": False}, {}, [("warning", "requeue")]),
    ],
)
def test_a_request_against_its_partition(options, fields, expected):
    gpu = {"PartitionName": "gpu", "Default": "YES", "MaxTime": "1-00:00:00", "MaxNodes": "32"}
    config = {"PreemptType": "preempt/partition_prio", "KillWait": "30"}
    options = {"time": "24:00:00", "nodes": "32", "requeue": True} | options
    assert faults(login_checks.judge_request(options, [gpu | fields], config, 100)) == expected


def test_milestones_are_not_counted_from_the_steps_that_epochs_replace(tracer):
    settings = ["checkpoint.keep=3", "checkpoint.keep_every=100", "model.vocab_size=128256"]
    recipe = load_recipe(REPOSITORY / "recipes/llama3_8b.yaml", [*settings, "train.epochs=1"])
    finding = judge_room(recipe, 4 * 12 * 8_030_261_248, 0)
    assert finding.level == "ok" and "Milestones are not counted" in finding.text


def test_a_resumed_run_that_lacks_room_only_for_milestones_gets_a_warning(tracer):
    settings = ["checkpoint.keep=3", "checkpoint.keep_every=100", "model.vocab_size=128256"]
    recipe = load_recipe(REPOSITORY / "recipes/llama3_8b.yaml", settings)
    assert judge_room(recipe, 2 * 12 * 8_030_261_248, 3).level == "warning"


@pytest.mark.parametrize(
    "setting",
    [
        "cluster.cpu_masks=[zz]",
        "slurm.setup=[if x]",
        "slurm.node_setup=[if x]",
        "slurm.container=/no.sif",
    ],
)
def test_a_login_node_names_a_key_with_which_no_job_starts(setting):
    assert list(check_job_keys(load_recipe(TINY, []))) == []
    (finding,) = check_job_keys(load_recipe(TINY, [setting]))
    assert finding.level == "broken"
    assert setting.partition("=")[0] in finding.text
