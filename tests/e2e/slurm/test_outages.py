"""A cluster that misbehaves around a run."""

import json
import shlex
import sys
import time

import pytest

from tests.e2e.slurm.programs import waiting_program
from tests.e2e.slurm.test_recovery_in_job import answers
from tests.support.runs import REPOSITORY, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


def test_a_run_submitted_inside_a_job_requeues_through_a_minute_without_slurmctld(job):
    submit = [sys.executable, "-m", "monarch_slurm", "submit", str(job.recipe), *job.overrides]
    submit += [waiting_program(job), "cluster.nodes=1", "slurm.extra.mem=1G"]
    outer = ["--wait", "-N2", "--mem-per-cpu=100", "--gres=gpu:1", "--wrap", shlex.join(submit)]
    assert job.call("sbatch", *outer).returncode == 0
    job.wait_for("GenerationStarted")
    wait_until((job.folder / "began-0").exists)
    status = job.status()

    job.cluster("run", "scontrol", "shutdown", "slurmctld")
    down_at = time.monotonic()
    job.cluster.kill(status["workers"][0])
    job.wait_for("Failed")
    assert job.status()["state"] in ("recovering", "silent")
    time.sleep(max(down_at + 60 - time.monotonic(), 0))  # the fault itself
    assert not job.events("Requeued")
    job.cluster("run", "slurmctld")

    wait_until((job.folder / "began-1").exists)
    job.release()
    final = job.finish()
    assert (final["state"], answers(final)) == ("completed", [("worker_died", "requeue")])
    assert final["job_id"] == status["job_id"]


def test_clocks_that_disagree_by_hours_change_no_figure(job):
    skews = {"login": 7200, "node1": -7200, "node2": 3600, "node3": -3600}
    job.env |= {"PYTHONPATH": str(REPOSITORY / "tests/support/clocks"), "SKEWS": json.dumps(skews)}
    began = time.monotonic()
    spare = ["cluster.nodes=1", "cluster.spare_nodes=2", "recovery.max_restarts=1"]
    job.submit(waiting_program(job), *spare)
    job.wait_for("GenerationStarted")
    status = job.status()
    assert (status["state"], status["controller"]["host"]) == ("running", "node1")
    job.cluster("kill", "node1")
    job.wait_for("GenerationStarted", generation=2)
    job.release()
    status = job.finish()
    assert (status["state"], answers(status)) == ("completed", [("controller_lost", "takeover")])
    assert 0 < status["seconds"]["recovery"] < sum(status["seconds"].values())
    assert sum(status["seconds"].values()) < time.monotonic() - began
