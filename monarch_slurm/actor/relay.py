"""A host's relay: it starts and watches the host's procs, and carries their messages."""

import contextlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from monarch_slurm.actor import messages
from monarch_slurm.actor.failure import MeshFailure, SupervisionError
from monarch_slurm.actor.lifeline import describe_exit
from monarch_slurm.actor.messages import LOST, RELAY_PROC, VALUE, Address, Answer, Message, Target
from monarch_slurm.actor.pipe import Pipe


@dataclass(frozen=True)
class ProcSettings:
    """How a host starts its procs."""

    environment: Mapping[str, str] | None = None
    log_path: Callable[[int], Path] | None = None
    """Where the output of a rank goes; by default, where the relay's own does."""
    ignored_signals: tuple[int, ...] = ()


@dataclass
class _Child:
    name: str
    rank: int
    mesh_name: str
    owner: Address
    process: subprocess.Popen[bytes]
    pipe: Pipe
    stopping: bool = False
    stop_replies: list[tuple[Address, int]] = field(default_factory=list)


@dataclass
class _Gather:
    waiting: dict[int, str]
    """The proc of each rank that has yet to answer."""
    answers: list[Answer] = field(default_factory=list)


class Relay:
    def __init__(
        self,
        host: int,
        host_name: str,
        to_own_process: Callable[[Message], None],
        settings: ProcSettings,
    ) -> None:
        self.host = host
        self.host_name = host_name
        self.to_other_host: Callable[[int, Message], None] = lambda host, message: None
        self._to_own_process = to_own_process
        self._settings = settings
        self._lock = threading.RLock()
        self._children: dict[str, _Child] = {}
        self._by_descriptor: dict[int, _Child] = {}
        self._fates: dict[str, str] = {}
        self._gathers: dict[Address, _Gather] = {}
        self._poll = select.epoll()
        # Procs die with the thread that started them, so one lasting thread starts them all.
        self._starter = ThreadPoolExecutor(1, "proc starter")
        threading.Thread(target=self._listen, name="relay", daemon=True).start()

    def handle(self, message: Message) -> None:
        """Act on a message from a proc, from another host or from this process."""
        with self._lock:
            match message:
                case messages.Reply(reply, answer):
                    self._gather(reply, answer)
                case messages.HostLost():
                    for proc in (RELAY_PROC, *self._children):
                        self._to_proc(proc, message)
                case (host, *_) if host != self.host:
                    assert isinstance(host, int)
                    self.to_other_host(host, message)
                case messages.Cast(_, targets, call):
                    self._cast(targets, call)
                case messages.Deliver(_, proc) | messages.Report(_, proc):
                    self._to_proc(proc, message)
                case messages.StartProcs():
                    self._starter.submit(self._start, message).result()
                case messages.StopProcs(_, targets, reply):
                    self._stop(targets, reply)

    def close(self) -> None:
        """Kill all procs, and wait a moment for them to be gone."""
        with self._lock:
            children = list(self._children.values())
            for child in children:
                child.stopping = True
                _kill_group(child)
        for child in children:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(5)

    def _to_proc(self, proc: str, message: Message) -> None:
        if proc == RELAY_PROC:
            self._to_own_process(message)
        elif child := self._children.get(proc):
            child.pipe.send(message)

    def _cast(self, targets: list[Target], call: messages.Call) -> None:
        if call.reply:
            self._gathers[call.reply] = _Gather({rank: proc for proc, rank in targets})
        for proc, rank in targets:
            if proc == RELAY_PROC or proc in self._children:
                self._to_proc(proc, messages.Invoke(rank, call))
            elif call.reply:
                self._gather(call.reply, self._lost(proc, rank))

    def _gather(self, reply: Address, answer: Answer) -> None:
        gather = self._gathers.get(reply)
        if gather is None or gather.waiting.pop(answer[0], None) is None:
            return
        gather.answers.append(answer)
        if not gather.waiting:
            del self._gathers[reply]
        if not gather.waiting or answer[1] == LOST:
            answers, gather.answers = gather.answers, []
            self.handle(messages.Deliver(*reply, answers))

    def _lost(self, proc: str, rank: int) -> Answer:
        fate = self._fates.get(proc, "was stopped")
        error = SupervisionError(f"The process of rank {rank} on {self.host_name} {fate}.")
        return rank, LOST, pickle.dumps(error)

    def _start(self, request: messages.StartProcs) -> None:
        # Blocked signals stay blocked through exec, until the proc has chosen to ignore them.
        signal.pthread_sigmask(signal.SIG_BLOCK, self._settings.ignored_signals)
        for name, rank in request.targets:
            ours, theirs = socket.socketpair()
            try:
                with theirs:
                    process = self._launch(rank, theirs.fileno())
            except OSError as error:
                ours.close()
                self._fates[name] = f"could not start: {error}"
                failure = MeshFailure(request.mesh_name, (rank,), self.host_name, self._fates[name])
                report = messages.Report(*request.owner, pickle.dumps(failure))
                threading.Thread(target=self.handle, args=(report,), daemon=True).start()
                continue
            child = _Child(name, rank, request.mesh_name, request.owner, process, Pipe(ours))
            child.pipe.send(
                messages.Welcome(
                    self.host,
                    self.host_name,
                    name,
                    request.search_path,
                    self._settings.ignored_signals,
                )
            )
            self._children[name] = self._by_descriptor[ours.fileno()] = child
            self._poll.register(ours, select.EPOLLIN)
            threading.Thread(target=self._await_exit, args=(child,), daemon=True).start()

    def _launch(self, rank: int, descriptor: int) -> subprocess.Popen[bytes]:
        with contextlib.ExitStack() as files:
            log_path = self._settings.log_path
            log = files.enter_context(log_path(rank).open("ab")) if log_path else None
            return subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-m",
                    "monarch_slurm.actor.proc",
                    str(descriptor),
                    str(os.getpid()),
                ],
                pass_fds=[descriptor],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._settings.environment,
                start_new_session=True,
            )

    def _stop(self, targets: list[Target], reply: Address) -> None:
        self._gathers[reply] = _Gather({rank: proc for proc, rank in targets})
        for proc, rank in targets:
            if child := self._children.get(proc):
                child.stopping = True
                child.stop_replies.append((reply, rank))
                _kill_group(child)
            else:
                self._fates.pop(proc, None)
                self._gather(reply, (rank, VALUE, pickle.dumps(None)))

    def _listen(self) -> None:
        while True:
            for descriptor, _ in self._poll.poll():
                with self._lock:
                    if child := self._by_descriptor.get(descriptor):
                        self._read(child)

    def _read(self, child: _Child) -> bool:
        """Handle what the child has sent. False when there is no more for now."""
        try:
            received = child.pipe.receive(socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except EOFError:
            self._hang_up(child)
            return False
        for message in received:
            self.handle(message)
        return True

    def _hang_up(self, child: _Child) -> None:
        if self._by_descriptor.pop(child.pipe.connection.fileno(), None):
            self._poll.unregister(child.pipe.connection)

    def _await_exit(self, child: _Child) -> None:
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, child.process.pid, os.WEXITED | os.WNOWAIT)
        with self._lock:
            _kill_group(child)  # before the reaping, which frees the group's id
            returncode = child.process.wait()
            while self._read(child):
                pass
            self._hang_up(child)
            child.pipe.connection.close()
            del self._children[child.name]
            if not child.stopping:
                fate = self._fates[child.name] = describe_exit(returncode)
                reason = f"process {child.process.pid} {fate}"
                failure = MeshFailure(child.mesh_name, (child.rank,), self.host_name, reason)
                self.handle(messages.Report(*child.owner, pickle.dumps(failure)))
            for reply, rank in child.stop_replies:
                self._gather(reply, (rank, VALUE, pickle.dumps(None)))
            for reply, gather in list(self._gathers.items()):
                for rank in [rank for rank, proc in gather.waiting.items() if proc == child.name]:
                    self._gather(reply, self._lost(child.name, rank))


def _kill_group(child: _Child) -> None:
    if child.process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.process.pid, signal.SIGKILL)
