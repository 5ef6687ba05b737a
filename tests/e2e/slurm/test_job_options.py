"""What becomes of the options and the state of a user's own job, with no training in it."""

import shlex
import sys

import pytest

from tests.support.runs import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

SUCCESSOR = """
import os
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.job import IS_SUCCESSOR, submit_successor
if IS_SUCCESSOR not in os.environ:
    (rundir := RunDir("run")).create()
    submit_successor(os.environ["SLURM_JOB_ID"], 2, rundir)
"""
PROGRAM = """
import os, subprocess, sys, time
command = ["squeue", "-h", "-j", os.environ["SLURM_JOB_ID"], "-O", "Requeue"]
with open("seen.txt", "a") as file:
    requeue = subprocess.check_output(command, text=True).strip()
    print(sys.argv[1], requeue, os.getenv("SLURM_OOM_KILL_STEP"), file=file)
if "SLURM_RESTART_COUNT" not in os.environ:
    time.sleep(600)
"""
TWO_RUNS = """#!/bin/bash
set -e
for name in run next; do
    monarch-slurm run recipe.yaml run.dir=$name run.args=$name
    echo after $(squeue -h -j $SLURM_JOB_ID -O Requeue) >>seen.txt
done
"""


def python_in_job(job, code, *options):
    (job.folder / "in_job.py").write_text(code)
    script = job.folder / "job.sbatch"
    script.write_text(f"#!/bin/bash\n{shlex.quote(sys.executable)} in_job.py\n")
    result = job.call("sbatch", "--parsable", *options, script)
    assert result.returncode == 0, result.stderr
    return int(result.stdout)


def preempt(job):
    job.cluster("run", "sbatch", "-p", "urgent", "-N4", "--exclusive", "-o/dev/null", "--wrap=true")


def test_a_successor_has_the_resources_from_sbatchs_command_line(job):
    def resources(job_id):
        words = job.cluster("run", "scontrol", "show", "job", job_id).split()
        return {w for w in words if w.startswith(("Num", "ReqB", "Over", "Net")) or "Tres" in w}

    for options in (
        "--gpus=4 --cpus-per-gpu=2 --mem-per-gpu=1G --threads-per-core=1 --network=abc",
        "-n2 --gpus-per-task=mi300x:2 -c3 --exclusive=user",
    ):
        first = python_in_job(job, SUCCESSOR, "-N2", *options.split())
        wait_until(lambda: not job.cluster.queue())
        assert resources(first + 1) == resources(first)


def test_gpus_for_each_of_several_tasks_on_a_node_are_refused(job):
    command = shlex.join(["monarch-slurm", "run", str(job.recipe), *job.overrides])
    job.call("sbatch", "-N2", "-n4", "--gpus-per-task=1", "-oout.txt", f"--wrap={command}")
    wait_until(lambda: not job.cluster.queue())
    assert "would see only one task's GPUs" in (job.folder / "out.txt").read_text()


def test_a_preempted_job_without_a_time_limit_knows_when_its_grace_time_ends(job):
    code = """
import signal
from monarch_slurm.slurm.job import SlurmJob
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print(SlurmJob.from_environment().info().seconds_left, flush=True)
while not (info := SlurmJob.from_environment().info()).preempted:
    signal.sigtimedwait([signal.SIGTERM], 0.5)
print(info.seconds_left)
"""
    output = job.folder / "out.txt"
    python_in_job(job, code, "--no-requeue", "--time=0", f"-o{output}")
    wait_until(lambda: output.exists() and output.read_text())
    preempt(job)
    wait_until(lambda: not job.cluster.queue())
    before, after = output.read_text().split()
    assert before == "None"
    assert 0 <= int(after) <= 10  # the partition's GraceTime


def test_a_job_that_was_preempted_may_be_requeued_only_while_a_run_goes_on(job):
    (job.folder / "program.py").write_text(PROGRAM)
    (job.folder / "recipe.yaml").write_text("run: {program: program.py}")
    (job.folder / "two.sbatch").write_text(TWO_RUNS)
    job.call("sbatch", "--requeue", "two.sbatch")
    seen = job.folder / "seen.txt"
    wait_until(lambda: seen.exists() and seen.read_text())
    preempt(job)
    assert job.finish()["state"] == "completed"
    lines = ["run 1 0", "run 1 0", "after 0", "next 1 0", "after 0"]
    assert seen.read_text().splitlines() == lines
