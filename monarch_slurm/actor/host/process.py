"""A proc as its host sees it: starting the process, reading its output, and waiting for its end."""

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
from typing import NamedTuple, Protocol

from monarch_slurm.actor.host.linux import Lifeline
from monarch_slurm.actor.host.output import LineFolder, OutputReader
from monarch_slurm.actor.host.reaper_client import Leftovers
from monarch_slurm.actor.transport.pipe import Pipe
from monarch_slurm.actor.transport.serialization import memfd_create

STACK_SIGNAL = signal.SIGURG
"""This signal makes a proc dump its stacks, even without the GIL. A starting proc ignores it."""

PROC_MODULE = "monarch_slurm.actor.host.proc_main"

_DRAIN_SECONDS = 0.5


@dataclass(frozen=True)
class ProcSettings:
    """How a host starts its procs."""

    environment: Mapping[str, str] | None = None
    log_path: Callable[[int, str], Path] | None = None
    """Returns the file that keeps a rank's output, given the rank and the label of its mesh."""
    ignored_signals: tuple[int, ...] = ()
    warm_source: "Callable[[str, int], Child | None] | None" = None
    """Given a mesh's label and a rank, returns a process that has done its imports, if any."""


class Descriptors(NamedTuple):
    """The file descriptors that connect a new process to its host."""

    connection: int
    stack_file: int
    lifeline: int
    stdout: int
    stderr: int


class Process(Protocol):
    """The leader of a process group, whether it is our own child or a fork of the template."""

    pid: int

    def send_signal(self, number: int, *, to_group: bool) -> None: ...

    def wait(self) -> int:
        """Waits for it to end, kills the rest of its group, and returns its exit status."""


class FreshProcess:
    """A new Python interpreter that runs `module`."""

    def __init__(self, settings: ProcSettings, module: str, *words: str, ends: Descriptors) -> None:
        # Blocked signals stay blocked through exec, until the proc has chosen to ignore them.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, settings.ignored_signals)
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", module, *map(str, ends[:2]), *words],
                pass_fds=ends[:3],
                stdin=subprocess.DEVNULL,
                stdout=ends.stdout,
                stderr=ends.stderr,
                env=settings.environment,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        self.pid = self._process.pid
        self._reaping = threading.Lock()

    def send_signal(self, number: int, *, to_group: bool) -> None:
        with self._reaping, contextlib.suppress(ProcessLookupError):
            if self._process.returncode is None:
                (os.killpg if to_group else os.kill)(self.pid, number)

    def wait(self) -> int:
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        self.send_signal(signal.SIGKILL, to_group=True)  # Reaping would free the group's id.
        with self._reaping:
            return self._process.wait()


class Child:
    """A process that dies with its host. Its descendants and shared memory end when it does."""

    label: str
    rank: int

    def __init__(self, start: Callable[[Descriptors], Process]) -> None:
        self._leftovers = Leftovers()
        with contextlib.ExitStack() as given, contextlib.ExitStack() as kept:
            ours, theirs = socket.socketpair()
            given.enter_context(theirs)
            self.pipe = Pipe(kept.enter_context(ours))
            self.stack_file = memfd_create("stacks")
            kept.callback(os.close, self.stack_file)
            lifeline = Lifeline()
            given.callback(os.close, lifeline.far_end)
            kept.callback(lifeline.cut)
            self._streams, outlets = [], []
            for reading, writing in (os.pipe(), os.pipe()):
                given.callback(os.close, writing)
                self._streams.append(open(reading, "rb", buffering=0))  # noqa: SIM115 - its reader closes it
                outlets.append(writing)
            self.process = start(
                Descriptors(theirs.fileno(), self.stack_file, lifeline.far_end, *outlets)
            )
            lifeline.tie(self.process.pid)
            self._leftovers.track(self.process.pid)
            self.close = kept.pop_all().close
        self.readers: list[OutputReader] = []

    @classmethod
    def fresh(cls, settings: ProcSettings, *words: str, module: str = PROC_MODULE) -> "Child":
        return cls(lambda ends: FreshProcess(settings, module, *words, ends=ends))

    def assign(self, label: str, rank: int, log: Path | None, output: LineFolder) -> None:
        """Gives the process its place in a mesh, and starts to read its output."""
        self.label, self.rank = label, rank
        self.readers = [
            OutputReader(source, log, output, (label, stream, rank))
            for stream, source in enumerate(self._streams, start=1)
        ]

    def send_signal(self, number: int) -> None:
        self.process.send_signal(number, to_group=False)

    def kill(self) -> None:
        self.process.send_signal(signal.SIGKILL, to_group=True)

    def wait(self) -> int:
        """Waits until the process and its leftovers are gone, and its output is in its log."""
        returncode = self.process.wait()
        self._leftovers.remove()
        for reader in self.readers:
            reader.join(_DRAIN_SECONDS)
        return returncode
