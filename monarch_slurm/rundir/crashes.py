"""Crash reports, by which an agent, a controller or a fork server says what exception killed it.

The process cannot write to the journal, which has one writer. It leaves a file in `control/`, and
whoever holds the journal next copies that in. Events call the fork server `template`. This module
is imported before anything that might crash, so it uses only our lowest layers.
"""

import contextlib
import errno
import faulthandler
import os
import re
import secrets
import socket
import sys
import threading
import traceback
from collections.abc import Container
from dataclasses import replace
from pathlib import Path

from monarch_slurm.errors import MonarchSlurmError, OutageError, SlurmError
from monarch_slurm.rundir import RunDir, clock, exists_uncached, replace_file
from monarch_slurm.rundir.events import Crashed, Process, decode_event, encode_event
from monarch_slurm.rundir.journal import DeposedError
from monarch_slurm.rundir.logs import printable
from monarch_slurm.rundir.outage import why_unusable

_HEADER = "Traceback (most recent call last):\n"
_FRAME = re.compile(r'^  File "(.*)", line (\d+).*\n(?:    .*\n|  \[.*\n)*', re.M)
_RANK_PREFIX = re.compile(r"^(\[rank\d+\]: )+", re.M)
"""torch prefixes tracebacks with this once a process group has existed, as in the fork server."""
_FATAL_SIGNAL = re.compile(
    r"^Fatal Python error: (?P<cause>.+)\n(?s:.*?)^Current thread .*\n(?P<frames>(?:  File .*\n)+)",
    re.M,
)
"""What faulthandler prints when a signal such as SIGILL or SIGSEGV ends a process."""
_PACKAGE = f"/{Path(__file__).parents[1].name}/"
"""Marks our own frames in a traceback, which for a dead process exists only as text in its log."""
_CONNECTION_THREAD = "connection"
"""The name that the actor layer's TCP server gives its threads. That layer is not imported here."""
_MAX_CHARACTERS = 16_000
_OUTSIDE_ERRORS = "|".join(kind.__name__ for kind in (DeposedError, OutageError, SlurmError))
_OUTSIDE_CAUSE = re.compile(
    rf"^[\w.]*((BrokenPipe|Connection\w*|DistNetwork|DistStore)Error|\b({_OUTSIDE_ERRORS}))\b"
    rf"|\[Errno ({errno.EIO}|{errno.ESTALE})\]",
    re.M,
)
"""Exceptions that only show that another process, Slurm or the file system has gone away."""


def parse_crash(output: str, process: Process, node: int | None = None) -> Crashed | None:
    """Find the crash that ends the output of a process on this host.

    Returns None if there is no traceback, or if its exception has a cause outside the process.
    """
    text = _RANK_PREFIX.sub("", printable(output)).rstrip() + "\n"
    frames = [*_FRAME.finditer(text)]
    if _HEADER not in text or not frames:
        return None
    exception = text[frames[-1].end() :]
    if _OUTSIDE_CAUSE.search(exception):
        return None
    # A library may raise at one place for many reasons, so our own last line counts too.
    ours = [frame for frame in frames if _PACKAGE in frame[1]]
    places = dict.fromkeys(f"{Path(f[1]).name}:{f[2]}" for f in (*ours[-1:], frames[-1]))
    kind = re.split(r"[:\n]", exception)[0]
    return _crash(process, node, f"{kind} at {', '.join(places)}", text[text.index(_HEADER) :])


def parse_fatal_signal(output: str, process: Process, node: int | None = None) -> Crashed | None:
    """Find the crash of a process on this host whose output shows that a signal killed it."""
    if not (found := _FATAL_SIGNAL.search(printable(output) + "\n")):
        return None
    frames = [line for line in found["frames"].splitlines() if '"<frozen ' not in line]
    text = "\n".join([_HEADER.rstrip(), *reversed(frames), f"Fatal signal: {found['cause']}"])
    return _crash(process, node, found["cause"], text)


def _crash(process: Process, node: int | None, signature: str, text: str) -> Crashed:
    text = text.rstrip()
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[: _MAX_CHARACTERS // 2]}\n[...]\n{text[-_MAX_CHARACTERS // 2 :]}"
    return Crashed(
        process=process,
        host=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        node=node,
        signature=signature,
        traceback=text,
    )


def write_crash_report(rundir: RunDir, job_epoch: int, crash: Crashed) -> None:
    """Leave a report. If that fails, the traceback is still in the log of the process."""
    name = f"{secrets.token_hex(6)}.json"
    with contextlib.suppress(OSError):
        (folder := rundir.crash_reports(job_epoch)).mkdir(exist_ok=True)
        replace_file(folder / name, encode_event(replace(crash, report=name)), private=True)


def read_crash_reports(
    rundir: RunDir, job_epoch: int | None, known: Container[str] = ()
) -> list[Crashed]:
    """The crashes of a job, oldest first, without those whose reports are named in `known`."""
    found = []
    if job_epoch is not None and exists_uncached(folder := rundir.crash_reports(job_epoch)):
        with contextlib.suppress(OSError):  # the next look finds the rest
            for name in os.listdir(folder):
                if name.endswith(".json") and name not in known:
                    found.append(decode_event((folder / name).read_bytes()))
    crashes = [event for event in found if isinstance(event, Crashed)]
    return sorted(crashes, key=lambda crash: crash.time)


def has_head_crashed(rundir: RunDir, job_epoch: int) -> bool:
    """True if a controller of this job, or the agent that starts the first one, has crashed."""
    return any(
        crash.process == "controller" or (crash.process, crash.node) == ("agent", 0)
        for crash in read_crash_reports(rundir, job_epoch)
    )


class CrashReporter:
    """Writes the crash reports of this process, and those of its fork server."""

    def __init__(
        self, rundir: RunDir, job_epoch: int, process: Process, node: int | None = None
    ) -> None:
        self.is_starting = process == "agent"
        """True until an agent first joins a controller."""
        self._rundir = rundir
        self._job_epoch = job_epoch
        self._process = process
        self._node = node
        self._exiting = threading.Lock()

    def install(self) -> None:
        """From now on, an uncaught exception in any of our threads ends the process."""
        faulthandler.enable(file=2)  # so that a fatal signal leaves a stack in the log
        sys.excepthook = lambda kind, error, frames: self._exit(error)
        threading.excepthook = self._on_thread_error

    def report(self, output: str, process: Process) -> bool:
        """Report the crash that an ended process's output shows. False if it shows none."""
        if crash := parse_crash(output, process, self._node):
            clock.sync_with(self._rundir.control)
            crash = replace(crash, time=clock.now(), at_start=self.is_starting)
            write_crash_report(self._rundir, self._job_epoch, crash)
        return crash is not None

    def _on_thread_error(self, ended: threading.ExceptHookArgs) -> None:
        """Exit if one of our threads crashed, unless it only served a single connection."""
        text = self._describe(error := ended.exc_value or ended.exc_type())
        is_connection = ended.thread and ended.thread.name == _CONNECTION_THREAD
        is_needed = _PACKAGE in text and not is_connection
        if is_needed and isinstance(error, Exception) and parse_crash(text, self._process):
            self._exit(error)
        threading.__excepthook__(ended)

    def _describe(self, error: BaseException) -> str:
        text = "".join(traceback.format_exception(error))
        if isinstance(error, OSError | MonarchSlurmError) and (why := why_unusable(self._rundir)):
            text += "".join(traceback.format_exception_only(OutageError(self._rundir, why)))
        return text

    def _exit(self, error: BaseException) -> None:
        self._exiting.acquire()  # only the first exception is the cause
        try:
            text = self._describe(error)
            with contextlib.suppress(OSError):
                print(text, end="", file=sys.stderr, flush=True)
            if isinstance(error, Exception):
                self.report(text, self._process)
        finally:
            os._exit(1)  # threads that wait inside the store would abort a normal exit
