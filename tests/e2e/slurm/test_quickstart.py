"""The quickstart page's commands as they are written, from a built wheel in an empty folder."""

import os
import subprocess

import pytest

from tests.e2e.local.test_packaging import install_wheel
from tests.support.manual import blocks
from tests.support.runs import REPOSITORY, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow]


def test_the_quickstart_works_as_written(cluster, tmp_path):
    (folder := tmp_path / "first").mkdir()
    path = f"{install_wheel(tmp_path)}:{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "XDG_STATE_HOME": str(tmp_path / "state")}
    said = {}
    for line in "".join(blocks(REPOSITORY / "docs/quickstart.md", "sh")).splitlines():
        result = subprocess.run(
            [*cluster.login, "bash", "-c", line],
            cwd=folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"
        said[line.split()[1]] = result.stdout

    for name in ("recipes/tiny.yaml", "sbatch/train.sbatch", "sbatch/mi300x.sbatch"):
        assert (folder / name).read_bytes() == (REPOSITORY / name).read_bytes()
    assert "completed" in said["list"]
    assert "Run completed." in said["logs"]
    assert (folder / "runs/tiny/report.html").exists()
    listed = [line.split() for line in said["checkpoint"].splitlines()[1:]]
    assert [(row[0], "(milestone)" in row) for row in listed] == [("20", True), ("40", False)]
    wait_until(lambda: not cluster.queue(), timeout=60)
