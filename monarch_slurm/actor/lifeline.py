"""Ties a process's life to its parent's, and describes how a process ended."""

import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with_parent(parent_pid: int, how: signal.Signals = signal.SIGKILL) -> None:
    """The kernel sends the signal when the *thread* that started this process ends."""
    _prctl(_PR_SET_PDEATHSIG, int(how))
    if os.getppid() != parent_pid:
        os._exit(1)


def describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-returncode, f'signal {-returncode}')}"
