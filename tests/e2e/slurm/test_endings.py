import pytest

from tests.support.runs import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

ENDLESS = ["train.steps=1000000", "cluster.procs_per_node=1", "checkpoint.every_steps=null"]


@pytest.mark.parametrize("how", ["scancel", "cancel"])
def test_a_cancelled_job_stays_cancelled(job, how):
    job_id = job.submit(*ENDLESS)
    job.wait_for("TrainingResumed")
    if how == "scancel":
        job.cluster("run", "scancel", job_id)
    else:
        assert job.cli("cancel", job.dir).returncode == 0
    status = job.finish()
    assert (status["state"], status["requeues"]) == ("cancelled", 0)
    assert job.cluster.job_state(job_id) == "CANCELLED"
    job.assert_nothing_left()

    job.cluster("run", "scontrol", "requeue", job_id)  # Slurm itself would let this revive it
    wait_until(lambda: not job.cluster.queue())
    assert job.status()["state"] == "cancelled"
    assert len(job.events("JobStarted")) == 1


def test_scancel_while_the_job_starts_is_final(job):
    job_id = job.sbatch(overrides=ENDLESS)
    job.wait_for("JobStarted")
    job.cluster("run", "scancel", job_id)
    assert job.finish()["state"] == "cancelled"
    job.assert_nothing_left()


@pytest.mark.parametrize(
    ("how", "state"), [("scancel", "cancelled"), ("cancel", "cancelled"), ("stop", "stopped")]
)
def test_a_pending_job_can_be_ended(job, how, state):
    job_id = job.submit("slurm.extra.hold=true")
    job.call("scancel", job_id) if how == "scancel" else job.cli(how, job.dir)
    assert job.status()["state"] == state
    assert job.cluster.queue() == []
    job.host = []  # a machine with no Slurm
    assert job.status()["state"] == state


def test_an_unreachable_slurm_gives_no_final_state(job):
    job.submit("slurm.extra.hold=true")
    job.cluster("run", "scontrol", "shutdown", "slurmctld")
    assert job.status()["state"] == "pending"


def test_stop_saves_and_frees_the_nodes(job):
    job_id = job.submit(*ENDLESS)
    job.wait_for("TrainingResumed")
    assert job.cli("stop", job.dir).returncode == 0
    status = job.finish()
    assert status["state"] == "stopped"
    assert status["checkpoints"][-1]["step"] == status["step"] > 0
    assert job.cluster.job_state(job_id) == "COMPLETED"
    job.assert_nothing_left()


def test_nothing_outlives_a_killed_run_command(job):
    job.sbatch(overrides=ENDLESS)
    job.wait_for("TrainingResumed")
    job.cluster.kill(job.events("JobStarted")[0])
    job.finish()
    wait_until(lambda: job.status()["state"] == "failed", timeout=20)
    job.assert_nothing_left()
