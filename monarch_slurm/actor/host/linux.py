"""Linux calls for hosts and procs: parent-death signals, signal handling, limits and OOM counts."""

import contextlib
import ctypes
import fcntl
import os
import re
import resource
import signal
import sys
import threading
import traceback
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl
_LOADER_MODULES = {
    "torch.utils.data.dataloader",
    "torchdata.stateful_dataloader.stateful_dataloader",
}
CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def die_with_parent(parent_pid: int, how: signal.Signals = signal.SIGKILL) -> None:
    """Has the kernel send us the signal `how` when the *thread* that started this process ends."""
    _prctl(_PR_SET_PDEATHSIG, int(how))
    if os.getppid() != parent_pid:
        os._exit(1)


class Lifeline:
    """A pipe by which the kernel kills a whole process group, even a frozen one, when we die.

    The group's leader must hold `far_end` open.
    """

    _near_ends: set[int] = set()  # noqa: RUF012 - shared on purpose

    def __init__(self) -> None:
        self.far_end, self._near_end = os.pipe()
        self._near_ends.add(self._near_end)

    def tie(self, group: int) -> None:
        """Has the kernel kill this process group when our end of the pipe closes."""
        fcntl.fcntl(self.far_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(self.far_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(self.far_end, fcntl.F_SETFL, os.O_ASYNC)

    def cut(self) -> None:
        self._near_ends.discard(self._near_end)
        os.close(self._near_end)

    @classmethod
    def _drop_all(cls) -> None:
        while cls._near_ends:
            os.close(cls._near_ends.pop())


os.register_at_fork(after_in_child=Lifeline._drop_all)


def ignore_signal(number: int, frame: object) -> None:
    """A signal handler that does nothing. Unlike SIG_IGN, it is not inherited through exec."""


def allow_many_descriptors() -> None:
    """Raises the limit on open files from the usual 1024, as each blob in transit holds one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 131072)), hard))


def process_state(pid: int) -> str | None:
    """Returns a process's state as `ps` shows it, such as "T" or "Z", or None if it is gone."""
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0]
    except OSError:
        return None


def describe_exit(returncode: int) -> str:
    """Describes a return code, as in "was killed by SIGSEGV"."""
    if returncode >= 0:
        return f"exited with status {returncode}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-returncode, f'signal {-returncode}')}"


def restore_sigterm_in_fork() -> None:
    """Lets SIGTERM end a proc's fork. A data loader's worker accepts it only from its parent."""
    if signal.getsignal(signal.SIGTERM) is ignore_signal:  # `terminate()` must work on the fork
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if is_called_by_loader():
        protect_loader_worker(os.getppid())


def is_called_by_loader() -> bool:
    """Returns whether one of torch's data loaders is on the calling thread's stack."""
    return any(
        frame.f_globals.get("__name__") in _LOADER_MODULES
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def protect_loader_worker(parent: int) -> None:
    """Makes a data loader's worker ignore Slurm's signals, except a SIGTERM from `parent`.

    Slurm signals every process, and the worker's death would end its rank before the last save.
    """
    for number in (signal.SIGUSR1, signal.SIGUSR2):  # the script's handlers may exit
        signal.signal(number, ignore_signal)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_exit_on_sigterm_from, args=(parent,), daemon=True).start()


def _exit_on_sigterm_from(parent: int) -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)


def oom_kills() -> int:
    """Returns how many processes of our cgroup the kernel's OOM killer has killed, 0 if unknown."""
    with contextlib.suppress(OSError):
        groups = dict(line.split(":", 2)[1:] for line in MEMBERSHIP.read_text().splitlines())
        if "memory" in groups:  # cgroup v1
            counts = CGROUP_ROOT / "memory" / groups["memory"].lstrip("/") / "memory.oom_control"
        else:
            counts = CGROUP_ROOT / groups.get("", "").lstrip("/") / "memory.events"
        if found := re.search(r"^oom_kill (\d+)", counts.read_text(), re.M):
            return int(found[1])
    return 0
