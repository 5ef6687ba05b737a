"""Recovery inside the allocation, with no requeue."""

import pytest

from tests.e2e.slurm.programs import waiting_program
from tests.support.runs import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

IN_PLACE = ["recovery.max_restarts=5", "recovery.max_requeues=0", "checkpoint.every_steps=null"]


def answers(status):
    return [(item["cause"], item["action"]) for item in status["recoveries"]]


def assert_never_left_memory(job):
    sources = [event["source"] for event in job.events("GenerationStarted")]
    assert sources == ["disk"] + ["memory"] * (len(sources) - 1)
    assert len(job.events("JobStarted")) == 1


def test_workers_and_controllers_are_killed_and_frozen(job, undisturbed):
    job.plant(pause_at=[15, 25, 35, 45], pause_start=2)
    job.submit(*IN_PLACE)
    job.cluster.kill(job.paused_at(15)["workers"][3])
    starting = wait_until(lambda: [*job.folder.glob("starting-*")])[0].name.split("-")
    job.cluster.kill({"host": starting[1], "pid": starting[2]})  # in the middle of the recovery
    job.go_on(15)
    for step, victim, number in (
        (25, "worker", "STOP"),
        (35, "controller", "9"),
        (45, "controller", "STOP"),
    ):
        status = job.paused_at(step)
        target = status["workers"][1] if victim == "worker" else status["controller"]
        job.cluster("on", target["host"], "kill", f"-{number}", target["pid"])
        wait_until(lambda known=status: len(job.status()["recoveries"]) > len(known["recoveries"]))
        job.go_on(step)
    status = job.finish()
    assert answers(status) == [
        *[("worker_died", "restart")] * 2,
        ("hang", "restart"),
        *[("controller_lost", "takeover")] * 2,
    ]
    assert status["recoveries"][2]["rank"] == 1
    assert job.cluster.job_state(status["job_id"]) == "COMPLETED"
    assert_never_left_memory(job)
    job.assert_same_result_as(undisturbed)


@pytest.mark.parametrize(
    ("rank", "fault"),
    [
        pytest.param(2, "kill", marks=pytest.mark.long),
        pytest.param(0, "kill", marks=pytest.mark.long),
        pytest.param(2, "cut", marks=pytest.mark.long),
        (0, "cut"),
    ],
)
def test_a_spare_replaces_a_lost_node_or_head(job, undisturbed, rank, fault):
    answer = ("node_lost", "spare") if rank else ("controller_lost", "takeover")
    job.plant(pause_at=[25, 45])
    job.submit(*IN_PLACE, "cluster.spare_nodes=1")
    host = job.paused_at(25)["workers"][rank]["host"]
    job.cluster(fault, host)
    job.go_on(25)
    assert host not in [worker["host"] for worker in job.paused_at(45)["workers"]]
    if fault == "cut":
        job.cluster("heal", host)
        # It rejoins, or Slurm has given it up, and ends what runs there.
        wait_until(
            lambda: (
                job.events("NodeReturned") or " idle " in job.cluster("run", "sinfo", "-hn", host)
            )
        )
    job.go_on(45)
    status = job.finish()
    if (rank, fault) == (0, "cut") and status["requeues"]:  # Slurm has cleaned up the batch script
        assert answers(status) == [answer, ("signal", "requeue")]
        assert [event["source"] for event in job.events("GenerationStarted")][1] == "memory"
    else:
        assert answers(status) == [answer]
        assert_never_left_memory(job)
    job.assert_same_result_as(undisturbed)


def test_a_run_shrinks_without_a_spare_and_grows_when_the_node_returns(job, undisturbed):
    job.plant(pause_at=[20, 30])
    job.submit(*IN_PLACE, "cluster.min_nodes=1")
    worker = job.paused_at(20)["workers"][2]
    agent = job.cluster.agent_of(worker)
    job.cluster("on", worker["host"], "kill", "-STOP", agent)
    job.wait_for("Restarted")
    job.go_on(20)
    assert job.paused_at(30)["world_size"] == 2
    job.cluster("on", worker["host"], "kill", "-CONT", agent)
    job.wait_for("NodeReturned")
    job.go_on(30)
    assert answers(job.finish()) == [("node_lost", "shrink"), ("node_returned", "grow")]
    assert [event["shard"] for event in job.events("GenerationStarted")] == [4, 2, 4]
    assert job.losses() == pytest.approx(undisturbed.losses(), abs=1e-4)
    assert_never_left_memory(job)
    job.assert_nothing_left()


def test_a_lost_head_whose_batch_script_then_dies_does_not_end_the_run(job):
    """As when Slurm cleans up a first node that was cut off, and has returned."""
    spare = ["cluster.nodes=1", "cluster.spare_nodes=1", "recovery.max_restarts=1"]
    first = job.submit(waiting_program(job), *spare, "recovery.heartbeat_timeout=8")
    job.wait_for("GenerationStarted")
    wait_until(lambda: len([*job.dir.glob("control/agents/*.json")]) == 2)
    head, script = job.status()["controller"], job.events("JobStarted")[0]
    agent = job.cluster("on", head["host"], "ps", "-o", "ppid=", "-p", head["pid"])
    job.cluster("on", head["host"], "kill", "-STOP", agent, head["pid"])
    job.wait_for("GenerationStarted", generation=2)
    # Slurm kills all at once. srun must have no time to take the other nodes' agents with it.
    processes = [srun := job.cluster("on", head["host"], "pgrep", "-P", script["pid"])]
    processes += job.cluster("on", head["host"], "pgrep", "-P", srun).split()
    for number in ("-STOP", "-KILL"):
        job.cluster("on", head["host"], "kill", number, *processes, script["pid"])
    wait_until(lambda: job.events("Requeued") or job.events("Finished"))
    job.release()
    status = job.finish()
    assert (status["state"], status["error"]) == ("completed", None)
    assert status["job_id"] != first
