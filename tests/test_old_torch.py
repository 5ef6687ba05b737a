import os
import tomllib

import pytest

from monarch_slurm import InputError
from monarch_slurm.node import versions
from tests.support.runs import REPOSITORY


@pytest.mark.parametrize("version", ["2.10.0a0+git449b176", "2.11.0+rocm7.2", "3.0.0"])
def test_a_sites_own_build_is_accepted(version, monkeypatch):
    monkeypatch.setattr(versions, "torch_build", lambda _: versions.TorchBuild(version))
    versions.require_supported_torch()
    monkeypatch.setattr(versions, "OLDEST_TORCH", (3, 1))
    with pytest.raises(InputError):
        versions.require_supported_torch()


@pytest.mark.parametrize("command", ["run", "submit"])
@pytest.mark.slow
def test_an_older_torch_is_refused_before_a_directory_is_made(experiment, tmp_path, command):
    (package := tmp_path / "site/torch").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "version.py").write_text("__version__ = '2.9.1+rocm6.4'\n")
    experiment.env["SLURM_CONF"] = os.devnull
    experiment.env["PYTHONPATH"] = str(package.parent)
    result = experiment.cli(command, experiment.recipe, *experiment.overrides)
    assert "has torch 2.9.1+rocm6.4, and torch 2.10 or later is needed" in result.stderr
    assert not experiment.dir.exists()


def test_the_bound_is_the_one_that_pip_knows():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert "torch>={}.{}".format(*versions.OLDEST_TORCH) in project["dependencies"]
