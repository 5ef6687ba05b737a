"""One proc as its host sees it: the process, its output and its end."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from monarch_slurm.actor.lifeline import Lifeline
from monarch_slurm.actor.output import Folder, Tap
from monarch_slurm.actor.pipe import Pipe

_DRAIN_SECONDS = 0.5


@dataclass(frozen=True)
class ProcSettings:
    """How a host starts its procs."""

    environment: Mapping[str, str] | None = None
    log_path: Callable[[int, str], Path] | None = None
    """The file that keeps all output of a rank, given the label of its mesh."""
    ignored_signals: tuple[int, ...] = ()


class Child:
    """It leads a process group, which ends with it and with this process."""

    def __init__(self, settings: ProcSettings, label: str, rank: int, output: Folder) -> None:
        with contextlib.ExitStack() as given, contextlib.ExitStack() as on_error:
            ours, theirs = socket.socketpair()
            given.enter_context(theirs)
            on_error.enter_context(ours)
            self.stack_file = os.memfd_create("stacks")
            on_error.callback(os.close, self.stack_file)
            self._lifeline = Lifeline()
            given.callback(os.close, self._lifeline.far_end)
            on_error.callback(self._lifeline.cut)
            # Blocked signals stay blocked through exec, until the proc has chosen to ignore them.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, settings.ignored_signals)
            given.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-m", "monarch_slurm.actor.proc", str(theirs.fileno())],
                pass_fds=[theirs.fileno(), self.stack_file, self._lifeline.far_end],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=settings.environment,
                start_new_session=True,
            )
            self._lifeline.tie(self.process.pid)
            on_error.pop_all()
        self.pipe = Pipe(ours)
        self.label = label
        self.rank = rank
        self._reaping = threading.Lock()
        log = settings.log_path(rank, label) if settings.log_path else None
        assert self.process.stdout and self.process.stderr
        self.taps = [
            Tap(source, log, output, (label, stream, rank))
            for stream, source in ((1, self.process.stdout), (2, self.process.stderr))
        ]

    def send_signal(self, number: int, *, to_group: bool = False) -> None:
        with self._reaping, contextlib.suppress(ProcessLookupError):
            if self.process.returncode is None:
                (os.killpg if to_group else os.kill)(self.process.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL, to_group=True)

    def wait(self) -> int:
        """Until the process has ended, and its last output is in its log."""
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)
        self.kill()  # before the reaping, which frees the group's id
        with self._reaping:
            returncode = self.process.wait()
        for tap in self.taps:
            tap.join(_DRAIN_SECONDS)
        return returncode

    def close(self) -> None:
        self.pipe.connection.close()
        self._lifeline.cut()
        os.close(self.stack_file)
