"""The actor machinery of one process: its ports, its actors, and its way to the relay."""

import atexit
import itertools
import os
import pickle
import secrets
import socket
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol

from monarch_slurm.actor import messages
from monarch_slurm.actor.failure import MeshFailure
from monarch_slurm.actor.messages import MAIN_HOST, RELAY_PROC, Address, Answer, Message
from monarch_slurm.actor.relay import ProcSettings, Relay


class Receiver(Protocol):
    """What stands behind a port. Its methods must not block."""

    def deliver(self, answers: list[Answer]) -> None: ...

    def host_lost(self, host: int, reason: str) -> None: ...


class Runtime:
    def __init__(self, host: int, host_name: str, proc: str) -> None:
        self.host = host
        self.proc = proc
        self.host_names = {host: host_name}
        self.lost_hosts: dict[int, str] = {}
        self.relay: Relay | None = None
        self.send: Callable[[Message], None]
        self.invoke: Callable[[messages.Invoke], None]
        self.receivers: dict[int, Receiver] = {}
        self._numbers = itertools.count(1)
        self._token = secrets.token_hex(4)
        self._failures: SimpleQueue[MeshFailure] = SimpleQueue()
        self._supervisor: threading.Thread | None = None

    @property
    def host_name(self) -> str:
        return self.host_names[self.host]

    def unique_name(self, name: str) -> str:
        return f"{name}-{self._token}-{next(self._numbers)}"

    def new_address(self) -> Address:
        return self.host, self.proc, next(self._numbers)

    def receive(self, message: Message) -> None:
        match message:
            case messages.Invoke():
                self.invoke(message)
            case messages.Deliver(_, _, port, answers):
                if receiver := self.receivers.get(port):
                    receiver.deliver(answers)
            case messages.Report(failure=failure):
                self.report(pickle.loads(failure))
            case messages.HostLost(host, reason):
                self.lost_hosts[host] = reason
                for receiver in list(self.receivers.values()):
                    receiver.host_lost(host, reason)

    def report(self, failure: MeshFailure) -> None:
        self._failures.put(failure)
        if self._supervisor is None:
            self._supervisor = threading.Thread(target=self._supervise, daemon=True)
            self._supervisor.start()

    def _supervise(self) -> None:
        while True:
            failure = self._failures.get()
            try:
                sys.modules["monarch_slurm.actor"].unhandled_fault_hook(failure)
            except BaseException:
                print(failure.report(), file=sys.stderr, flush=True)
                sys.stdout.flush()
                atexit._run_exitfuncs()
                os._exit(1)


_current: Runtime | None = None
_creation = threading.Lock()


def current() -> Runtime:
    """This process's runtime. In a plain program, the first use makes it a host of its own."""
    if _current is None:
        with _creation:
            if _current is None:
                become_host(MAIN_HOST, socket.gethostname(), ProcSettings())
    assert _current is not None
    return _current


def become_host(host: int, host_name: str, settings: ProcSettings) -> Relay:
    runtime = Runtime(host, host_name, RELAY_PROC)
    runtime.relay = Relay(host, host_name, runtime.receive, settings)
    runtime.send = runtime.relay.handle
    atexit.register(runtime.relay.close)
    install(runtime)
    return runtime.relay


def install(runtime: Runtime) -> None:
    global _current
    _current = runtime
