"""No file that others can read holds the text of `slurm.setup`, `env` or the arguments."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.e2e.slurm.conftest import SlurmExperiment
from tests.support.privacy import MARK, leaks_in, plant_secrets
from tests.support.runs import wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]

# It runs the command twice, as the other user may be unable to read the modules that it imports.
AS_COLLEAGUE = """
import contextlib, io, os, sys
from monarch_slurm.cli import main
with contextlib.redirect_stdout(io.StringIO()):
    main(sys.argv[1:])
os.setgroups([])
os.setgid(65534)
os.setuid(65534)
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture
def job(cluster):
    """In a folder that others can enter, which pytest's own are not."""
    umask = os.umask(0o022)
    (folder := Path(tempfile.mkdtemp(prefix="privacy-"))).chmod(0o755)
    plant_secrets(made := SlurmExperiment(folder, cluster))
    yield made
    os.umask(umask)
    shutil.rmtree(folder, ignore_errors=True)


def as_colleague(*arguments):
    command = [sys.executable, "-c", AS_COLLEAGUE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_a_script_that_quotes_its_secrets_shows_them_only_to_its_owner(job):
    job.submit()
    assert job.finish()["state"] == "failed"
    assert job.cli("report", job.dir).returncode == 0
    assert leaks_in(job.folder) == []
    assert f"{MARK}-setup" in (job.dir / "logs/rank-0.log").read_text()
    error = json.loads(as_colleague("status", job.dir, "--json").stdout)["error"]
    assert "['<run.args[0]>', '--verbose'] <env.NCCL_KEPT> <env.TYPED> <slurm.setup[0]>" in error
    assert "private to the run's owner" in as_colleague("logs", job.dir).stderr


@pytest.mark.long
def test_an_sbatch_file_its_successor_and_a_resume_leave_no_secret(job):
    job.sbatch("--nodes=1", "--no-requeue", overrides=["recovery.max_requeues=1"])
    assert job.finish()["state"] == "failed"
    assert list(job.dir.glob("slurm/*_successor.sh"))
    assert any(MARK in path.read_text() for path in job.folder.glob("slurm-*.out"))
    resumed = job.cli("resume", job.dir, f"slurm.node_setup=absent-{MARK}", "--wait")
    assert "slurm.node_setup failed" in resumed.stdout + resumed.stderr
    assert leaks_in(job.folder) == []


@pytest.mark.long
def test_a_sweep_over_secrets_with_a_failing_set_up_leaves_none(job):
    words = [f"env.KEY={MARK}-a,{MARK}-b", f"slurm.setup=absent-{MARK}"]
    assert job.cli("sweep", job.recipe, *job.overrides, *words).returncode == 0
    wait_until(lambda: not job.cluster.queue())
    runs = json.loads(job.cli("list", job.dir, "--json").stdout)["runs"]
    assert [run["state"] for run in runs] == ["failed", "failed"]
    assert leaks_in(job.folder) == []
