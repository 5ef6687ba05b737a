"""Each fault is real, and each run must end, unattended, with the weights of an undisturbed one."""

import json

import pytest

from tests.support.runs import REPOSITORY, flip_a_byte, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


def causes(status):
    assert {recovery["action"] for recovery in status["recoveries"]} == {"requeue"}
    assert status["requeues"] == len(status["recoveries"])
    return [recovery["cause"] for recovery in status["recoveries"]]


def resumed_from(job):
    return [generation["step"] for generation in job.events("GenerationStarted")]


def test_a_one_minute_limit_hit_twice_loses_no_step(job, undisturbed):
    job.plant(step_seconds=2)
    job_id = job.submit("slurm.time=1", "recovery.max_requeues=0", "checkpoint.every_steps=null")
    status = job.finish()
    assert (status["job_id"], causes(status)) == (job_id, ["time_limit", "time_limit"])
    assert [recovery["steps_lost"] for recovery in status["recoveries"]] == [0, 0]
    job.assert_same_result_as(undisturbed)


def test_a_killed_worker_under_sbatch_and_a_recipe_edited_meanwhile(job, undisturbed):
    edited = job.folder / "recipe.yaml"
    edited.write_text(f"base: {job.recipe}")
    job.recipe = edited
    job.plant(hold_at=25)
    job_id = job.sbatch()
    victim = job.wait_until_held(20)["workers"][3]
    edited.write_text(edited.read_text() + "\noptimizer: {lr: 1}")
    job.cluster.kill(victim)
    job.release()
    status = job.finish()
    assert (status["job_id"], causes(status)) == (job_id, ["worker_died"])
    assert (status["recoveries"][0]["rank"], status["recoveries"][0]["host"]) == (3, victim["host"])
    assert resumed_from(job) == [0, 20]
    job.assert_same_result_as(undisturbed)


@pytest.mark.parametrize(
    ("rank", "cause"),
    [(2, "node_lost"), pytest.param(0, "controller_lost", marks=pytest.mark.long)],
)
def test_an_unplugged_node(job, undisturbed, rank, cause):
    job.plant(hold_at=25)
    job_id = job.submit()
    before = job.wait_until_held(20)
    host = before["workers"][rank]["host"]
    assert (host == before["controller"]["host"]) == (rank == 0)
    job.cluster("kill", host)
    job.release()
    status = job.finish()
    assert (status["job_id"], causes(status)) == (job_id, [cause])
    assert status["recoveries"][0]["host"] == host
    assert host not in job.events("GenerationStarted")[-1]["hosts"]
    assert f"ExcNodeList={host}" in job.cluster("run", "scontrol", "show", "job", job_id)
    job.assert_same_result_as(undisturbed)


@pytest.mark.long
def test_a_head_that_is_cut_off_and_comes_back_damages_nothing(job, undisturbed):
    job.plant(hold_at=25)
    job.submit()
    head = job.wait_until_held(20)["controller"]["host"]
    job.cluster("cut", head)
    job.release()
    job.wait_for("GenerationStarted", generation=2)
    job.cluster("heal", head)
    assert job.finish()["requeues"] == 1
    job.assert_same_result_as(undisturbed)


@pytest.mark.long
def test_the_only_node_unplugged(job):
    job.plant(hold_at=25)
    job.submit("cluster.nodes=1", "cluster.procs_per_node=1")
    job.cluster("kill", job.wait_until_held(20)["controller"]["host"])
    job.release()
    status = job.finish()
    assert (status["state"], causes(status)) == ("completed", ["job_lost"])
    assert resumed_from(job) == [0, 20]


def preempt(job):
    job.cluster(
        "run", "sbatch", "-p", "urgent", "-N4", "--exclusive", "-o", "/dev/null", "--wrap", "true"
    )


@pytest.mark.long
def test_preemption_saves_first(job, undisturbed):
    job.plant(hold_at=5)
    job_id = job.sbatch(overrides=["checkpoint.every_steps=null", "recovery.max_requeues=0"])
    wait_until((job.folder / "holding").exists)
    preempt(job)
    job.wait_for("Interrupted")
    job.release()
    status = job.finish()
    assert (status["job_id"], causes(status)) == (job_id, ["preemption"])
    assert status["recoveries"][0]["steps_lost"] == 0
    assert resumed_from(job)[1] >= 5
    job.assert_same_result_as(undisturbed)


@pytest.mark.long
def test_a_preemption_does_not_wait_for_a_granted_step_that_outlasts_the_grace_time(job):
    planned = job.cli("plan", REPOSITORY / "recipes/llama3_8b.yaml", "--json")
    grace = {"seconds": 10, "source": "the GraceTime of partition main", "fits": False}
    assert json.loads(planned.stdout)["grace"] == grace
    job.plant(pause_at=[2, 3], step_seconds=1)
    job.sbatch(overrides=["checkpoint.every_steps=null", "train.steps=4"])
    job.paused_at(2)
    preempt(job)
    job.wait_for("Interrupted")
    job.go_on(2)
    drained = job.wait_for("Drained")
    assert (drained["step"], drained["problem"]) == (2, None)
    job.go_on(3)
    [recovery] = job.finish()["recoveries"]
    assert (recovery["cause"], resumed_from(job)) == ("preemption", [0, 2])
    noticing, *others = recovery["phases"].values()
    assert noticing == 0 and min(others) > 0
    assert sum(others) == pytest.approx(recovery["seconds"], abs=0.01)


def test_a_successor_follows_where_requeue_is_forbidden_and_the_save_did_not_fit(job, undisturbed):
    job.plant(hold_in_save=20)
    first = job.sbatch("--no-requeue", "--partition=gpu", "--time=7", "--gres=gpu:1")
    job.wait_until_held(10)
    preempt(job)
    successor = job.wait_for("JobQueued")["job_id"]
    job.release()
    status = job.finish()
    assert first != successor == status["job_id"]
    assert causes(status) == ["preemption"]
    shown = job.cluster("run", "squeue", "-h", "-t", "all", "-j", successor, "-o", "%P %l %D %b")
    assert shown == "gpu 7:00 2 gres:gpu:1"
    assert resumed_from(job) == [0, 10]
    job.assert_same_result_as(undisturbed)


def test_a_kill_in_the_middle_of_a_save(job, undisturbed):
    job.plant(hold_in_save=30)
    job.submit()
    status = job.wait_until_held(20)
    assert list(job.dir.glob("checkpoints/step-00000030-*.partial/*.distcp"))
    job.cluster.kill(status["workers"][1])
    job.release()
    assert causes(job.finish()) == ["worker_died"]
    assert resumed_from(job) == [0, 20]
    assert not list(job.dir.glob("checkpoints/*.partial"))
    job.assert_same_result_as(undisturbed)


@pytest.mark.long
def test_a_flipped_byte_in_the_newest_checkpoint(job, undisturbed):
    job.plant(hold_at=25)
    job.submit()
    status = job.wait_until_held(20)
    flip_a_byte(job.checkpoint() / "__3_0.distcp")
    job.cluster.kill(status["workers"][0])
    job.release()
    job.finish()
    assert resumed_from(job) == [0, 10]
    story = job.cli("logs", job.dir).stdout
    assert "Skipped checkpoints/step-00000020-gen-1: __3_0.distcp does not match" in story
    job.assert_same_result_as(undisturbed)


def test_a_failure_that_recurs_stops_the_run_with_its_traceback(job):
    job.plant(raise_at=[1, 11])
    job_id = job.submit("recovery.max_requeues=1", "cluster.procs_per_node=1")
    status = job.finish()
    assert (status["state"], status["requeues"]) == ("failed", 1)
    host = job.events("GenerationStarted")[-1]["hosts"][1]
    assert f"Rank 1 on {host}" in status["error"]
    assert "Traceback" in status["error"]
    assert "ValueError: a planted bug" in status["error"]
    assert job.cluster.job_state(job_id) == "FAILED"
    job.assert_nothing_left()


TWO_RUNS = """#!/bin/bash
#SBATCH --array=3-4
set -e
[ $SLURM_ARRAY_TASK_ID = 4 ] || exit 0
echo $# >> arguments.txt
monarch-slurm run recipe.yaml run.dir=run run.args=first
monarch-slurm run recipe.yaml run.dir=next
"""
WAITS_ONCE = """
import os, sys, time
if "first" in sys.argv and not os.path.exists("seen"):
    open("seen", "w").close()
    time.sleep(600)
"""


def test_a_member_of_the_users_own_array_has_a_successor_that_starts_its_next_run(job):
    (job.folder / "program.py").write_text(WAITS_ONCE)
    (job.folder / "recipe.yaml").write_text("run: {program: program.py}")
    (job.folder / "two.sbatch").write_text(TWO_RUNS)
    array = job.call("sbatch", "--parsable", "--no-requeue", "two.sbatch").stdout.strip()
    wait_until((job.folder / "seen").exists)
    job.cluster("run", "scancel", "--signal=USR2", f"{array}_4")
    assert job.wait_for("JobQueued")["job_id"] == f"{int(array) + 2}_4"
    wait_until(lambda: not job.cluster.queue())
    assert job.status()["state"] == "completed"
    assert "completed" in job.cli("status", "next").stdout
    assert (job.folder / "arguments.txt").read_text() == "0\n0\n"

    assert job.cli("resume", job.dir, "run.args=again").returncode == 0
    wait_until(lambda: not job.cluster.queue())
    assert (job.status()["state"], len(job.events("Completed"))) == ("completed", 2)
