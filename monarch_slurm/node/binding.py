"""Holds a process to its seat's cores and memory, as far as the kernel allows."""

import contextlib
import ctypes
import os
import platform
from pathlib import Path

from monarch_slurm.node.placing import Placement
from monarch_slurm.rocm.sysfs import format_cpus, numbered

_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "ppc64le": 261}  # libc has no wrapper
_MPOL_PREFERRED = 1
_MOST_NUMA_NODES = 1024


def bind(seat: Placement) -> None:
    """Every thread, since affinity is a thread's. Later threads and children inherit it."""
    if not seat.cores:
        return
    try:
        os.sched_setaffinity(0, seat.cores)
    except OSError as error:
        print(f"Warning: cannot bind to CPUs {format_cpus(seat.cores)}: {error.strerror}.")
        return
    bound: set[int] = set()
    while threads := numbered(Path("/proc/self/task")).keys() - bound:  # one may start another
        for thread in threads:
            with contextlib.suppress(OSError):  # it has ended
                os.sched_setaffinity(thread, seat.cores)
        bound |= threads
    prefer_memory(seat)


def prefer_memory(seat: Placement) -> None:
    """For this thread and those it starts. A full node spills over, and a refusal does no harm."""
    call, node = _SET_MEMPOLICY.get(platform.machine()), seat.numa_node
    if not (call and seat.prefers_memory and node is not None and node < _MOST_NUMA_NODES):
        return
    mask = (ctypes.c_uint64 * (_MOST_NUMA_NODES // 64))()
    mask[node // 64] = 1 << node % 64
    word = ctypes.c_long
    ctypes.CDLL(None).syscall(word(call), word(_MPOL_PREFERRED), mask, word(_MOST_NUMA_NODES + 1))
