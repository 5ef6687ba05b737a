"""Starting an agent in a container: mounts, and which copy of a dependency it imports."""

import os
import sys
import tomllib
from pathlib import Path

import pytest

from monarch_slurm import load_recipe
from monarch_slurm.slurm import container
from monarch_slurm.slurm.container_main import (
    DEPENDENCIES,
    PACKAGE_HOME,
    fallback_mounts,
    with_fallbacks,
    with_venv_first,
)
from monarch_slurm.slurm.image_mount import root_offset
from tests.support.runs import REPOSITORY, SMALL


def recipe(*overrides):
    return load_recipe(SMALL, overrides)


def test_the_runs_folders_are_bound_once_each_and_join_the_users_mounts(tmp_path, monkeypatch):
    for name in ("work/run", "far", "text"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "work/tokens").symlink_to(tmp_path / "far")
    monkeypatch.chdir(tmp_path / "work")
    keys = ["run.dir=run", "data.files=[tokens, ../text/*.txt]", "slurm.container=a#b:1"]
    chosen = recipe(*keys, "slurm.container_args=[--container-mounts, /a:/b, --container-writable]")
    paths = container.needed_paths(chosen)
    assert paths == [str(tmp_path / name) for name in ("far", "text", "work")]
    image, mounts, _, theirs = container.pyxis_options(chosen.slurm, paths)
    assert (image, theirs) == ("--container-image=a#b:1", "--container-writable")
    assert mounts.endswith(f"{REPOSITORY}/monarch_slurm:{PACKAGE_HOME}/monarch_slurm,/a:/b")


def test_only_a_plain_image_is_mounted_by_us():
    root = "4    |1       |NONE    |45056-90112   |FS (Squashfs/*System/amd64)\n"
    assert root_offset(root) == 45056
    assert root_offset(root + "5    |1  |NONE |90112-99000 |FS (Ext3/Overlay/amd64)") is None
    assert root_offset(root.replace("Squashfs", "Encrypted squashfs")) is None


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
