"""Tells a SIGKILL of the kernel's out-of-memory killer from any other, by the cgroup's count."""

import contextlib
import re
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def oom_kills() -> int:
    """The processes that it has killed so far in this process's cgroup. 0 if that is unknown."""
    with contextlib.suppress(OSError):
        groups = dict(line.split(":", 2)[1:] for line in MEMBERSHIP.read_text().splitlines())
        if "memory" in groups:  # cgroup v1
            counts = CGROUP_ROOT / "memory" / groups["memory"].lstrip("/") / "memory.oom_control"
        else:
            counts = CGROUP_ROOT / groups.get("", "").lstrip("/") / "memory.events"
        if found := re.search(r"^oom_kill (\d+)", counts.read_text(), re.M):
            return int(found[1])
    return 0
