"""Looking in on a job, from its wait in the queue to its disappearance."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

PROGRAM = """
import pathlib, time
print("alive", flush=True)
if not (tried := pathlib.Path("tried")).exists():
    tried.touch()
    raise KeyError("the first cause")
print("again", flush=True)
time.sleep(600)
"""


def read_until(process, words):
    heard = ""
    while words not in heard:
        line = process.stdout.readline()
        assert line, heard
        heard += line
    return heard


def test_a_job_is_watched_from_the_queue_until_it_vanishes(job):
    def start(*arguments):
        command = [*job.host, "timeout", "300", sys.executable, "-m", "monarch_slurm", *arguments]
        return subprocess.Popen([*command, job.dir], stdout=subprocess.PIPE, text=True)

    (job.folder / "program.py").write_text(PROGRAM)
    (recipe := job.folder / "recipe.yaml").write_text("run: {program: program.py}")
    job.recipe, job.overrides = recipe, [f"run.dir={job.dir}", "cluster.device=cpu"]
    job_id = job.submit("slurm.extra.begin=now+1hour")
    watch, follow = start("status", "--watch"), start("logs", "--follow")
    seen = read_until(watch, "Slurm's reason is BeginTime; expected ")
    job.cluster("run", "scontrol", "update", f"job={job_id}", "StartTime=now")
    read_until(follow, "again")
    assert "KeyError: 'the first cause'" in job.cli("logs", job.dir, "--error").stdout
    seen += read_until(watch, "Restarting the workers.")

    job.cluster("kill", job.status()["controller"]["host"])  # so that nothing can write an ending
    job.cluster("run", "scancel", job_id)
    seen += read_until(watch, "silent")
    job.cluster("run", "scontrol", "update", "nodename=node[1-4]", "state=down", "reason=test")
    seen += watch.communicate()[0]
    assert (watch.returncode, job.status()["state"]) == (1, "cancelled")
    assert "\x1b" not in seen and "\r" not in seen
    assert "Run cancelled." in follow.communicate()[0]
    job.cli("report", job.dir)
    assert "node-hours in all" in (job.dir / "report.html").read_text()
