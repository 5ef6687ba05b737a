"""Mounts a container image where Slurm's signals cannot end the mount.

Without privileges, Apptainer serves an image from a squashfuse process of its own. Slurm's warning
signal kills that process, and the image's files vanish before the run has saved. We start the
same program with those signals blocked, in the kind of namespace that Apptainer would make.

`python -m monarch_slurm.slurm.image_mount SQUASHFUSE IMAGE OFFSET FOLDER COMMAND...`
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from monarch_slurm.actor.host import die_with_parent

_NEW_USER_AND_MOUNT_NAMESPACES = 0x10000000 | 0x00020000
_READ_ONLY_NO_SUID_NO_DEVICES = 7


def with_own_mount(
    command: Sequence[str], folder: str, environment: Mapping[str, str]
) -> list[str] | None:
    """Rewrites an Apptainer `command`, which ends in the image, to use our mount at `folder`.

    Returns None if the image is no plain squashfs, or Apptainer runs as root.
    """
    runtime, *options, image = command
    if not os.path.isfile(image) or "--unsquash" in options:
        return None

    def output(*words: str) -> str:
        run = subprocess.run([runtime, *words], capture_output=True, text=True, env=environment)
        return run.stdout

    built = dict(re.findall(r"^(\w+)=(.*)$", output("buildcfg"), re.M))
    helpers = Path(built.get("LIBEXECDIR", ""), built.get("PACKAGE_NAME", "").split("-")[0], "bin")
    if (helpers / "starter-suid").exists() and not {"--userns", "-u"} & {*options}:
        return None
    path = f"{helpers}:{os.path.dirname(runtime)}:{environment.get('PATH', os.defpath)}"
    server = shutil.which("squashfuse_ll", path=path) or shutil.which("squashfuse", path=path)
    with open(image, "rb") as file:
        offset = 0 if file.read(4) == b"hsqs" else root_offset(output("sif", "list", image))
    if server is None or offset is None:
        return None
    ours = [sys.executable, "-m", __name__, server, image, str(offset), folder]
    return [*ours, runtime, *options, "--userns", folder]


def root_offset(listing: str) -> int | None:
    """Returns the root's offset in `apptainer sif list`, or None for an overlay or encryption."""
    systems = re.findall(r"\|\s*(\d+)-\d+\s*\|\s*FS \(([^/]+)/", listing)
    return int(systems[0][0]) if [kind for _, kind in systems] == ["Squashfs"] else None


def _mount(server: str, image: str, offset: str, folder: str) -> None:
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()

    def check(result: int) -> None:
        if result:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    check(libc.unshare(_NEW_USER_AND_MOUNT_NAMESPACES))
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    fuse = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={fuse},rootmode=40000,user_id={user},group_id={group},allow_other"
    flags = ctypes.c_ulong(_READ_ONLY_NO_SUID_NO_DEVICES)
    check(libc.mount(b"squashfuse", os.fsencode(folder), b"fuse", flags, options.encode()))
    subprocess.Popen(
        [server, "-f", "-o", f"offset={offset}", image, f"/dev/fd/{fuse}"],
        pass_fds=[fuse],
        preexec_fn=partial(die_with_parent, os.getpid()),
    )
    os.close(fuse)  # so that readers get an error, and do not hang, if the server ends


if __name__ == "__main__":  # started with Slurm's signals blocked, which the server inherits
    try:
        _mount(*sys.argv[1:5])
    except OSError as error:
        sys.exit(f"Cannot mount {sys.argv[2]}: {error}")
    sys.exit(subprocess.call(sys.argv[5:], preexec_fn=partial(die_with_parent, os.getpid())))
