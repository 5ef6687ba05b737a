"""Lets a person reach a running program from another terminal, for stacks or the debugger."""

import contextlib
import json
import os
import secrets
import socket
import struct
import sys
import threading
from typing import Literal

from monarch_slurm.actor import desk, runtime
from monarch_slurm.actor.doorway import AuthenticatedServer, ConnectionInfo, connect, count_dropped
from monarch_slurm.actor.root import is_interactive
from monarch_slurm.actor.stacks import collect_stacks, describe_stacks

_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
_CONNECT_SECONDS = 10
_at_terminal = threading.Lock()


def open_console(address: str) -> ConnectionInfo:
    key = secrets.token_bytes(32)
    return ConnectionInfo(*AuthenticatedServer(address, key, _serve).place, key.hex())


def open_local_console() -> None:
    """For a plain program: its own user finds it by its pid, and no port is opened."""
    desk.set_pause_handler(_announce_in_plain_program)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_local_name(os.getpid()))
    except OSError:  # taken, by a program of this pid in another container
        listener.close()
        return
    listener.listen()

    def serve(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            if _peer_user(connection) == os.getuid():
                _serve(connection)
            else:
                count_dropped("another user's connection")

    def accept() -> None:
        while True:
            threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=accept, name="console", daemon=True).start()


def _local_name(pid: int) -> str:
    return f"\0monarch-slurm/{pid}"


def _peer_user(connection: socket.socket) -> int:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    user: int = _CREDENTIALS.unpack(raw)[1]
    return user


def _serve(connection: socket.socket) -> None:
    connection.settimeout(None)
    with connection.makefile("r") as lines:

        def ask(text: str, prompt: str) -> str | None:
            connection.sendall(json.dumps([text, prompt]).encode() + b"\n")
            return json.loads(lines.readline() or "null") if prompt else None

        if lines.readline() == "debug\n":
            desk.converse(ask)
        else:
            ask(describe_stacks(collect_stacks(runtime.current_runtime().hosts)), "")
        connection.sendall(b"null\n")
        lines.readline()  # the visitor closes first


def attach_console(program: ConnectionInfo | int, purpose: Literal["debug", "stacks"]) -> None:
    """Converse on this terminal with a run's console, or with the plain program of a pid."""
    if isinstance(program, ConnectionInfo):
        place = (program.address, program.port)
        connection = connect(place, bytes.fromhex(program.key), _CONNECT_SECONDS)
    else:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(_local_name(program))
        if _peer_user(connection) != os.getuid():
            raise PermissionError("it belongs to another user")
    connection.settimeout(60)
    with connection, connection.makefile("r") as lines:
        connection.sendall(f"{purpose}\n".encode())
        while said := json.loads(lines.readline() or "null"):
            answer = _ask_here(*said)
            if said[1]:
                connection.sendall(json.dumps(answer).encode() + b"\n")


def _ask_here(text: str, prompt: str) -> str | None:
    print(text, end="", flush=True)
    try:
        return input(prompt) if prompt else None
    except EOFError:
        return None


def debug() -> None:
    """Debug the actors that wait at a breakpoint, from the REPL or notebook that spawned them."""
    with _at_terminal:
        desk.converse(_ask_here)


def _announce_in_plain_program(pause: desk.Pause) -> None:
    how = (
        "monarch_slurm.actor.debug()" if is_interactive() else f"monarch-slurm debug {os.getpid()}"
    )
    if is_interactive() or not _has_terminal():
        print(f"{desk.describe(pause)} is paused. Attach with: {how}", file=sys.stderr, flush=True)
    else:
        # Not at once, so that ranks which stop together are listed together.
        timer = threading.Timer(0.3, _debug_if_paused)
        timer.daemon = True
        timer.start()


def _debug_if_paused() -> None:
    with _at_terminal:
        if desk.any_actor_paused():
            desk.converse(_ask_here)


def _has_terminal() -> bool:
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (OSError, ValueError, AttributeError):
        return False
