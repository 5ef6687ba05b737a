"""A proxy that runs Slurm's commands for the processes in a container on its node.

Its Unix socket is abstract, so it needs no mount and leaves no file. Both ends refuse another
user. A request and its answer are one line of JSON each. Only the standard library is imported.
"""

import contextlib
import fcntl
import json
import os
import secrets
import signal
import socket
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from monarch_slurm.errors import SlurmError

PROXY_VARIABLE = "MONARCH_SLURM_GO_BETWEEN"
"""The variable that names the socket. Only processes inside a container have it."""

COMMANDS = ("sacctmgr", "sbatch", "scancel", "scontrol", "sinfo", "squeue")

_CREDENTIALS = struct.Struct("iII")


def new_proxy_address() -> str:
    """Returns a random name for a proxy's socket."""
    return f"monarch-slurm-{secrets.token_hex(16)}"


class SlurmProxy:
    """Runs commands through `call`, on threads of its own, for as long as this process lives."""

    def __init__(
        self, address: str, call: Callable[..., str], greeting: Mapping[str, object]
    ) -> None:
        self._call = call
        self._greeting = greeting
        self.has_agent = threading.Event()
        self.has_lost_agent = threading.Event()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind("\0" + address)
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            if _is_same_user(connection):
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            else:
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, ValueError):
            request = _receive(connection)
            if "arguments" in request:
                _send(connection, self._run(**request))
            elif "tie" in request:
                try:
                    connection.recv(1)
                finally:
                    self.has_lost_agent.set()
            else:
                self.has_agent.set()
                _send(connection, self._greeting)

    def _run(
        self, arguments: list[str], stdin: str, changes: dict[str, str | None]
    ) -> dict[str, str]:
        if arguments[0] not in COMMANDS:
            return {"error": f"{arguments[0]} is not one of {', '.join(COMMANDS)}"}
        env = {name: value for name, value in (os.environ | changes).items() if value is not None}
        try:
            return {"output": self._call(arguments, stdin=stdin, env=env)}
        except SlurmError as error:
            return {"error": str(error)}


def ask(
    address: str, arguments: Sequence[str], stdin: str, env: Mapping[str, str] | None, wait: float
) -> str:
    """Runs a command through the proxy, and returns its output.

    Only the variables that `env` changes are sent, as a new job must not inherit those of the
    image.
    """
    wanted = os.environ if env is None else env
    changes = {
        name: wanted.get(name)
        for name in {*wanted, *os.environ}
        if wanted.get(name) != os.environ.get(name)
    }
    try:
        with _connect(address, wait) as connection:
            _send(connection, {"arguments": list(arguments), "stdin": stdin, "changes": changes})
            answer = _receive(connection)
    except (OSError, ValueError) as error:
        raise SlurmError(
            f"The proxy that runs {arguments[0]} outside the container gave no answer: {error}"
        ) from None
    if "error" in answer:
        raise SlurmError(answer["error"])
    return str(answer["output"])


def greet(address: str) -> dict[str, Any]:
    """Fetches the agent's greeting. A socket that survives exec shows if either side dies."""
    with _connect(address, None) as tie:
        # A runtime may hide its parent's death. The proxy sends no data: only its exit signals us.
        fcntl.fcntl(tie, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(tie, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(tie, fcntl.F_SETFL, os.O_ASYNC)
        _send(tie, {"tie": True})
        os.set_inheritable(tie.detach(), True)
    with _connect(address, None) as connection:
        _send(connection, {})
        return _receive(connection)


def _connect(address: str, wait: float | None) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(wait)
        connection.connect("\0" + address)
        if not _is_same_user(connection):
            raise PermissionError("another user holds its socket")
        on_failure.pop_all()
    return connection


def _is_same_user(connection: socket.socket) -> bool:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(peer)[1] == os.geteuid())


def _send(connection: socket.socket, message: Mapping[str, object]) -> None:
    connection.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)


def _receive(connection: socket.socket) -> dict[str, Any]:
    with connection.makefile("rb") as lines:
        return dict(json.loads(lines.readline()))
