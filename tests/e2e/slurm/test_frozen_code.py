"""What is edited after a submission reaches no job of it."""

import shutil

import pytest

from tests.support.runs import REPOSITORY, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

TASK = """
import os, pathlib, time, torch, monarch_slurm
from version import VERSION

HERE = pathlib.Path(__file__).parent

class Line(monarch_slurm.Task):
    def model(self):
        with (HERE / "seen.txt").open("a") as seen:
            print("task 1, module", VERSION, file=seen)
        return torch.nn.Linear(1, 1)

    def dataset(self):
        return torch.arange(200.0).view(-1, 1) / 200

    def loss(self, model, batch):
        if "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(1)
        return (model(batch) - batch).square().mean()
"""
PROGRAM = """
import os, sys, time
from monarch_slurm.actor import Actor, all_hosts, endpoint

class Reader(Actor):
    @endpoint
    def read(self):
        import version
        return version.VERSION

seen = all_hosts().spawn_procs().spawn("reader", Reader).read.call_one().get()
print("version", seen, "in", os.getcwd(), "with", *sys.argv[1:], flush=True)
while "SLURM_RESTART_COUNT" not in os.environ and "first" in sys.argv:
    time.sleep(0.1)
"""


def test_a_task_file_edited_after_submission_does_not_affect_the_requeued_job(job):
    (job.folder / "task.py").write_text(TASK)
    (job.folder / "version.py").write_text("VERSION = 1")
    job_id = job.submit("run.task=task.py:Line", "cluster.nodes=1", "cluster.procs_per_node=1")
    (job.folder / "task.py").write_text(TASK.replace("task 1", "task 2"))
    job.wait_for("TrainingResumed")
    (job.folder / "task.py").write_text("half an edit(")
    (job.folder / "version.py").write_text("VERSION = 2")
    job.cluster("run", "scancel", "--signal=USR2", job_id)
    status = job.finish()
    assert (status["state"], status["requeues"]) == ("completed", 1)
    assert (job.folder / "seen.txt").read_text() == "task 1, module 1\n" * 2
    assert next(job.dir.glob("code/*/recipe.yaml")).read_text() == job.recipe.read_text()


@pytest.mark.long
def test_a_run_from_an_sbatch_file_outlives_its_files_and_resumes_by_that_script(job):
    (job.folder / "program.py").write_text(PROGRAM)
    (job.folder / "version.py").write_text("VERSION = 1")
    job.recipe = job.folder / "recipe.yaml"
    job.recipe.write_text("run: {program: program.py, args: [first]}")
    script = job.folder / "mine.sbatch"
    usual = (REPOSITORY / "sbatch/train.sbatch").read_text()
    script.write_text(usual.replace("set -e", "echo ran >> script.txt"))
    options = ["--parsable", "--nodes=1", "--time=7"]
    job_id = job.call("sbatch", *options, script, job.recipe, *job.overrides).stdout.strip()
    wait_until(lambda: job.events("GenerationStarted"))
    (job.folder / "version.py").write_text("VERSION = 2")
    script.unlink()
    job.recipe.unlink()
    job.cluster("run", "scancel", "--signal=USR2", job_id)
    assert (job.finish()["state"], len(job.events("Launched"))) == ("completed", 1)

    job.dir = shutil.move(job.dir, job.folder / "moved")
    resume = f"cd / && monarch-slurm resume {job.dir} run.args=second --wait"
    result = job.call("sh", "-c", resume)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "the live code differs" in result.stderr
    output = (job.dir / "logs/output.log").read_text()
    assert f"version 1 in {job.folder} with second" in output
    assert "version 2" not in output
    assert (job.folder / "script.txt").read_text() == "ran\n" * 3
    job_id = job.events("JobQueued")[-1]["job_id"]
    assert job.cluster("run", "squeue", "-h", "-t", "all", "-j", job_id, "-o", "%l %D") == "7:00 1"
