"""The template process, which imports a module once and then forks procs on request.

Its arguments are those of `proc_main`. The module's `warm_up()` prepares it, and the module's
`probe()` must succeed in a fork, or else the template exits.
"""

import contextlib
import importlib
import os
import select
import signal
import socket
import sys
from collections.abc import Callable

from monarch_slurm.actor.host import proc_main
from monarch_slurm.actor.host.process import Descriptors
from monarch_slurm.actor.host.warm_start import NUMBER, gc_frozen

_PROBE_SECONDS = 120
_DEVICES = ("/dev/kfd", "/dev/dri/", "/dev/nvidia", "/dev/infiniband/")


def _why_forking_is_unsafe(probe: Callable[[], None]) -> str | None:
    for name in os.listdir("/proc/self/fd"):
        if (path := os.path.realpath(f"/proc/self/fd/{name}")).startswith(_DEVICES):
            return f"importing opened {path}"
    if (pid := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(_PROBE_SECONDS)
            probe()
            status = 0
        finally:
            os._exit(status)
    return "a forked process failed a trial computation" if os.waitpid(pid, 0)[1] else None


def _serve(connection: socket.socket) -> Descriptors:
    """Forks on request and returns only in the fork. The requester gets its pid and exit status."""
    outlets: dict[int, int] = {}
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake)
    connection.sendall(b"r")
    while True:
        if connection.fileno() not in select.select([connection.fileno(), woken], [], [])[0]:
            os.read(woken, 4096)
            _report_exits(outlets)
            continue
        request, descriptors, _, _ = socket.recv_fds(connection, 1, 6, socket.MSG_CMSG_CLOEXEC)
        if not request:
            os._exit(0)
        outlet, *ends = descriptors
        if (pid := os.fork()) == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setpgid(0, 0)
            for descriptor in (woken, wake, outlet, connection.detach(), *outlets.values()):
                os.close(descriptor)
            return Descriptors(*ends)
        os.setpgid(pid, pid)  # The parent does this too, so the group exists before it is reported.
        outlets[pid] = outlet
        os.write(outlet, NUMBER.pack(pid))
        for descriptor in ends:
            os.close(descriptor)


def _report_exits(outlets: dict[int, int]) -> None:
    while outlets and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT | os.WNOHANG)):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(ended.si_pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
        if outlet := outlets.pop(ended.si_pid, None):
            with contextlib.suppress(BrokenPipeError):
                os.write(outlet, NUMBER.pack(status))
            os.close(outlet)


def main(descriptor: int, module_name: str) -> None:
    """Warms up and serves requests. Each fork goes on as a proc."""
    with gc_frozen():
        module = importlib.import_module(module_name)
        module.warm_up()
    if problem := _why_forking_is_unsafe(module.probe):
        print(f"Workers will not be forked: {problem}.", file=sys.stderr)
        sys.exit(os.EX_UNAVAILABLE)  # 1 would mean an uncaught exception
    ends = _serve(socket.socket(fileno=descriptor))
    for stream, given in ((1, ends.stdout), (2, ends.stderr)):
        os.dup2(given, stream)
        os.close(given)
    proc_main.main(ends.connection, ends.stack_file)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[3])
