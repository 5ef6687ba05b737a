"""Ties a process's life to its parent's, and other matters between a process and the kernel."""

import contextlib
import ctypes
import fcntl
import os
import resource
import signal

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with_parent(parent_pid: int, how: signal.Signals = signal.SIGKILL) -> None:
    """The kernel sends the signal when the *thread* that started this process ends."""
    _prctl(_PR_SET_PDEATHSIG, int(how))
    if os.getppid() != parent_pid:
        os._exit(1)


class Lifeline:
    """A pipe by which the kernel kills a whole process group, frozen or not, when we die.

    The group's leader must hold `far_end` open.
    """

    _near_ends: set[int] = set()  # noqa: RUF012 - shared on purpose

    def __init__(self) -> None:
        self.far_end, self._near_end = os.pipe()
        self._near_ends.add(self._near_end)

    def tie(self, group: int) -> None:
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
    """Unlike SIG_IGN, this is not passed on through exec."""


def allow_many_descriptors() -> None:
    """Each large value under way holds one, and the usual soft limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 131072)), hard))


def process_state(pid: int) -> str | None:
    """The kernel's letter for it."""
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0]
    except OSError:
        return None


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-returncode, f'signal {-returncode}')}"
