"""Small file systems that a test can really fill."""

import contextlib
import errno
import itertools
import subprocess

import pytest


@contextlib.contextmanager
def mounted_tmpfs(folder, options="size=4m"):
    folder.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder]).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def remount(folder, options):
    subprocess.run(["mount", "-o", f"remount,{options}", folder], check=True)


def fill(folder, leave=0):
    """Takes all space but `leave` bytes, with a file that it returns."""
    with (filler := folder / "filler").open("ab", buffering=0) as file:
        with pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(2**16))
        file.truncate(file.tell() - leave)
    return filler


def use_up_inodes(folder):
    for number in itertools.count():
        try:
            (folder / f"filler-{number}").touch()
        except OSError as error:
            assert error.errno == errno.ENOSPC
            return
