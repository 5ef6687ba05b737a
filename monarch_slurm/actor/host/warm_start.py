"""Starts procs quickly, by having their imports done before they are needed.

`ForkServer` forks them from a template process, and `StandbyPool` starts them ahead of time. A
`Standby` is one such process whose owner chooses, as it goes, what it is to import.
"""

import builtins
import contextlib
import gc
import os
import pickle
import select
import signal
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from monarch_slurm.actor.host.linux import process_state
from monarch_slurm.actor.host.output import LineFolder, print_lines
from monarch_slurm.actor.host.process import (
    PROC_MODULE,
    Child,
    Descriptors,
    FreshProcess,
    ProcSettings,
)
from monarch_slurm.actor.transport.messages import OutputLine, WarmUp

NUMBER = struct.Struct("i")
_READY_SECONDS = 600
_FORK_SECONDS = 10
_REPORT_SECONDS = 5
_KEPT_LINES = 400
_REFILL_SECONDS = 2  # so that importing does not slow the recovery that emptied the pool


@contextlib.contextmanager
def gc_frozen() -> Iterator[None]:
    """Disables garbage collection in the block, and then exempts all objects with `gc.freeze`.

    The collector would rescan torch's objects during the import, and copy their pages in a fork.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_packages_before_their_modules() -> None:
    """From now on, `import torch.nn` waits until another thread has finished importing `torch`.

    Python locks the module first and its package second, and does not wait for a package that is
    half imported. Two threads that enter torch by different modules therefore make its import
    fail, and the next attempt aborts the process.
    """
    plain_import = builtins.__import__

    def ordered_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        package, dot, _ = name.partition(".")
        if package and dot and not level:
            plain_import(package)
        return plain_import(name, globals, locals, fromlist, level)

    builtins.__import__ = ordered_import


def _has_ended(pid: int) -> bool:
    return process_state(pid) in (None, "Z")


class _Watcher(threading.Thread):
    """Prints a template's output, and passes on its stderr if it dies of an exception."""

    def __init__(self, template: Child, report_crash: Callable[[str], bool]) -> None:
        super().__init__(name="template", daemon=True)
        self.template = template
        self.saw_crash = False
        self._report_crash = report_crash
        self._errors: deque[str] = deque(maxlen=_KEPT_LINES)
        self._output = LineFolder(self._print)
        template.assign("template", 0, None, self._output)
        self.start()

    def _print(self, lines: list[OutputLine]) -> None:
        self._errors.extend(text for _, stream, text, _ in lines if stream == 2)
        print_lines(lines)

    def run(self) -> None:
        status = self.template.wait()
        self._output.flush()
        self.saw_crash = status == 1 and self._report_crash("\n".join(self._errors))

    def dispose(self) -> None:
        """Waits briefly for the template to exit, so its status is known, and then kills it."""
        self.join(_REPORT_SECONDS)
        _dispose(self.template)


class _Fork:
    """A proc that the template has forked. The template reports its pid, and later its status."""

    def __init__(self, watcher: _Watcher, ends: Descriptors) -> None:
        template, self._watcher = watcher.template, watcher
        reading, writing = os.pipe()
        self._news = open(reading, "rb", buffering=0)  # noqa: SIM115 - `wait` closes it
        try:
            socket.send_fds(template.pipe.connection, [b"f"], [writing, *ends], socket.MSG_NOSIGNAL)
        finally:
            os.close(writing)
        if (pid := self._read(_FORK_SECONDS)) is None:
            raise TimeoutError("the template gave no answer")
        self.pid = pid

    def _read(self, seconds: float) -> int | None:
        poll = select.poll()
        poll.register(self._news, select.POLLIN)
        data = self._news.read(NUMBER.size) if poll.poll(1000 * seconds) else None
        if data == b"":
            raise ConnectionError("the template has ended")
        return NUMBER.unpack(data)[0] if data else None

    def send_signal(self, number: int, *, to_group: bool) -> None:
        with contextlib.suppress(ProcessLookupError):
            if not self._news.closed:
                (os.killpg if to_group else os.kill)(self.pid, number)

    def wait(self) -> int:
        with self._news:
            try:
                while (status := self._read(_FORK_SECONDS / 5)) is None:
                    if _has_ended(self.pid):  # The template has not reported it, so is suspended.
                        self._watcher.template.send_signal(signal.SIGCONT)
            except ConnectionError:  # The template is gone, and only it can report the fork's exit.
                self.send_signal(signal.SIGKILL, to_group=True)
                self._watcher.join(_REPORT_SECONDS)  # Report the template's crash first.
                return -signal.SIGKILL
        return status


class ForkServer:
    """Forks procs from a template process, which it restarts in the background if it is lost.

    If the template exits with status 1, `report_crash(stderr)` returns whether that was a crash.
    """

    def __init__(
        self, settings: ProcSettings, module: str, report_crash: Callable[[str], bool]
    ) -> None:
        self._settings = settings
        self._module = module
        self._report_crash = report_crash
        self._ready: _Watcher | None = None

    def start(self, *, may_retry: bool = True) -> bool:
        """Starts the template and waits. Returns False if forking is unsafe or it crashes twice."""
        child = Child.fresh(self._settings, self._module, module=f"{__package__}.template_main")
        watcher = _Watcher(child, self._report_crash)
        child.pipe.connection.settimeout(_READY_SECONDS)
        with contextlib.suppress(OSError):
            if child.pipe.connection.recv(1):
                self._ready = watcher
                return True
        watcher.dispose()
        return watcher.saw_crash and may_retry and self.start(may_retry=False)

    def take(self, label: str, rank: int) -> Child | None:
        """Returns a new fork, or None while there is no template."""
        if template := self._ready:
            try:
                return Child(lambda ends: _Fork(template, ends))
            except OSError:
                self._ready = None
                threading.Thread(target=self._replace, args=(template,), daemon=True).start()
        return None

    def _replace(self, lost: _Watcher) -> None:
        lost.dispose()
        with contextlib.suppress(OSError):  # Without a template, procs start as new interpreters.
            self.start()


class StandbyPool:
    """Keeps as many warmed-up procs waiting as were ever needed at once."""

    def __init__(self, settings: ProcSettings, module: str, count: int) -> None:
        self._settings = settings
        self._module = module
        self._count = count
        self._taken = 0
        self._waiting: deque[Child] = deque()
        self._refill()

    def take(self, label: str, rank: int) -> Child | None:
        """Returns a waiting proc, or None if none is left."""
        self._taken += 1
        if self._taken == 1:
            timer = threading.Timer(_REFILL_SECONDS, self._refill)
            timer.daemon = True
            timer.start()
        while self._waiting:
            child = self._waiting.popleft()
            if not _has_ended(child.process.pid):
                return child
            _dispose(child)
        return None

    def _refill(self) -> None:
        self._count, self._taken = max(self._count, self._taken), 0
        with contextlib.suppress(OSError):
            while len(self._waiting) < self._count:
                self._waiting.append(Child.fresh(self._settings, self._module))


class Standby(Child):
    """A new process that runs what it is given, in order, until it is made a proc."""

    def __init__(self, settings: ProcSettings) -> None:
        super().__init__(lambda ends: FreshProcess(settings, PROC_MODULE, ends=ends))

    def run(self, function: Callable[..., object], *arguments: object) -> None:
        """Queues a call, and returns at once. If the call raises, the process exits."""
        self.pipe.send(WarmUp(pickle.dumps((function, arguments))))

    def is_alive(self) -> bool:
        return not _has_ended(self.process.pid)

    def dispose(self) -> None:
        _dispose(self)


def _dispose(child: Child) -> None:
    child.kill()
    child.wait()
    child.close()
