"""Which copy of a dependency an agent imports in a container."""

import os
import sys
import tomllib
from pathlib import Path

import pytest

from monarch_slurm.slurm.container_main import (
    DEPENDENCIES,
    fallback_mounts,
    with_fallbacks,
    with_venv_first,
)
from tests.support.runs import REPOSITORY


def test_the_oldest_usable_versions_are_those_of_pyproject():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    bounds = {requirement.partition(",")[0] for requirement in project["dependencies"]}
    assert {f"{d.distribution}>={'.'.join(map(str, d.oldest))}" for d in DEPENDENCIES} <= bounds


@pytest.mark.parametrize(
    ("source", "is_replaced"),
    [
        ("__version__ = '2.3.0'", False),
        ("__version__ = '2.1.2'", True),
        ("raise Exception('Could not deserialize ATN with version 3')", True),
    ],
)
def test_the_launchers_copy_replaces_only_one_that_is_of_no_use(tmp_path, source, is_replaced):
    home, image = tmp_path / "home", tmp_path / "image"
    for mount in fallback_mounts(str(home)):
        folder, target = map(Path, mount.split(":"))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(folder)
    image.mkdir()
    (image / "omegaconf.py").write_text(source)
    expected = [f"{home}/omegaconf"] * is_replaced + [str(image)]
    assert with_fallbacks([str(image)], str(home), os.environ) == expected


def test_a_venv_goes_between_the_users_folders_and_those_of_the_image_that_suit_it():
    same, other = (f"/opt/lib/python3.{sys.version_info.minor + n}/site-packages" for n in (0, 1))
    image = [other, same, "/workspace"]
    found = with_venv_first(["/mine", *image], image, ["/venv"])
    assert found == ["/mine", "/venv", same, "/workspace"]
