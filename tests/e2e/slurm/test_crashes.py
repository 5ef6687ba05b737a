import pytest

from monarch_slurm.actor.host.process import Child
from tests.support.crashes import plant_crash

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


def test_agents_that_always_crash_end_the_job_without_a_requeue(job):
    plant_crash(job, "agent", Child.__init__)
    result = job.cli("submit", job.recipe, *job.overrides, "recovery.max_restarts=3", "--wait")
    assert result.returncode == 1, result.stdout + result.stderr
    status = job.finish()
    assert (status["state"], status["requeues"]) == ("failed", 0)
    about_job = job.cluster("run", "scontrol", "show", "job", status["job_id"])
    assert "Restarts=0" in about_job and "JobState=FAILED" in about_job
    hosts = ["node1", "node2"]
    first, _ = status["crashes"]
    assert sorted(first["hosts"]) == hosts
    for shown in (
        result.stdout,
        (job.dir / f"logs/job-{status['job_id']}.log").read_text(),
        status["error"],
        job.cli("logs", job.dir, "--error").stdout,
    ):
        assert any(f"The agent on {host} crashed.\nTraceback" in shown for host in hosts), shown
        assert "ZeroDivisionError: planted" in shown
