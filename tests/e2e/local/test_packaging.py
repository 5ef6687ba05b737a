import subprocess
import sys
import venv
from functools import partial

import pytest

from tests.support.runs import REPOSITORY

# tests/e2e/slurm/test_quickstart.py trains from the wheel too.
pytestmark = [pytest.mark.slow, pytest.mark.long]


def call_in(folder, *command):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_wheel(tmp_path):
    """Builds it, and returns the `bin` of a new environment that has it."""
    call = partial(call_in, tmp_path)
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, REPOSITORY)
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)  # a copy of conda's Python cannot find its libraries
    python = environment / "bin/python"
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        *tmp_path.glob("*.whl"),
    )
    # The dependencies are borrowed, to spare a download. The package itself is found first.
    packages = next(environment.glob("lib/*/site-packages"))
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    assert str(packages) in call(
        python, "-c", "import monarch_slurm; print(monarch_slurm.__file__)"
    )
    assert (packages / "monarch_slurm/py.typed").exists()
    return environment / "bin"


def test_a_built_wheel_trains_outside_the_checkout(tmp_path):
    call = partial(call_in, tmp_path)
    command = install_wheel(tmp_path) / "monarch-slurm"
    call(command, "init")
    for name in ("recipes/tiny.yaml", "sbatch/train.sbatch", "sbatch/mi300x.sbatch"):
        assert (tmp_path / name).read_bytes() == (REPOSITORY / name).read_bytes()
    output = call(command, "run", "recipes/tiny.yaml", "train.steps=3", "cluster.procs_per_node=1")
    assert "Run completed." in output
    assert (tmp_path / "runs/tiny/checkpoints/step-00000003-gen-1").is_dir()
