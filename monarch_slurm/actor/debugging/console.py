"""The console, through which a person sees a running program's stacks or debugs its actors.

It runs in the hub's process, where it keeps the sessions of the actors that wait at a breakpoint.
"""

import contextlib
import json
import os
import re
import secrets
import socket
import struct
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Literal

from monarch_slurm.actor.calls import run_on_proc
from monarch_slurm.actor.debugging.stacks import collect_stacks, describe_stacks
from monarch_slurm.actor.runtime import current_runtime
from monarch_slurm.actor.supervision import is_interactive
from monarch_slurm.actor.transport import tcp
from monarch_slurm.actor.transport.messages import ProcId

_QUIET_SECONDS = 2
_HELP = """\
list                            the actors that are paused
attach ACTOR RANK               debug one with pdb, until `detach` or `continue`
cast ACTOR ranks(0,2:4) CMD     run a pdb command in several
continue                        let all go on
quit                            leave them paused
"""

Ask = Callable[[str, str], str | None]
"""Shows a text and a prompt, and returns the reply, or None without a prompt or at end of input."""

_CREDENTIALS = struct.Struct("3i")  # pid, uid, gid
_CONNECT_SECONDS = 10
_at_terminal = threading.Lock()


@dataclass(frozen=True)
class Pause:
    """An actor that waits at a breakpoint, and where in the code it is."""

    id: str
    proc: ProcId
    actor: str
    rank: int
    host: str
    where: str

    def __str__(self) -> str:
        return f"{self.actor} {self.rank} on {self.host} at {self.where}"


@dataclass
class _Session:
    pause: Pause
    text: str = ""
    commands: SimpleQueue[str] = field(default_factory=SimpleQueue)
    settled: threading.Event = field(default_factory=threading.Event)
    """Set while the actor waits for a command, and after it has resumed."""


_sessions: dict[str, _Session] = {}
_pause_handler: Callable[[Pause], None] | None = None


def set_pause_handler(handler: Callable[[Pause], None]) -> None:
    """Sets the function that tells the user when an actor has stopped at a breakpoint."""
    global _pause_handler
    _pause_handler = handler


def any_actor_paused() -> bool:
    """Returns whether some actor waits at a breakpoint."""
    return bool(_sessions)


def next_command(pause: Pause, text: str) -> str:
    """Takes a paused actor's pdb output, and waits until a person types a command for it."""
    is_new = pause.id not in _sessions
    session = _sessions.setdefault(pause.id, _Session(pause))
    session.pause, session.text = pause, session.text + text
    session.settled.set()
    if is_new:
        (_pause_handler or _announce_in_plain_program)(pause)
    return session.commands.get()


def resumed(pause_id: str, text: str) -> None:
    """Ends the session of an actor that has left the debugger, or has died."""
    if session := _sessions.pop(pause_id, None):
        session.text += text
        session.settled.set()
        session.commands.put("continue")  # frees the thread that waited for a dead actor


def paused() -> list[_Session]:
    """Returns the sessions that wait for a command, after ending those whose process has died."""
    for session, probe in [(s, run_on_proc(s.pause.proc, bool)) for s in list(_sessions.values())]:
        with contextlib.suppress(TimeoutError):
            if probe.exception(_QUIET_SECONDS):
                resumed(session.pause.id, "The process has ended.\n")
    waiting = [session for session in list(_sessions.values()) if session.settled.is_set()]
    return sorted(waiting, key=lambda session: (session.pause.actor, session.pause.rank))


def _command(sessions: list[_Session], command: str) -> None:
    """Sends a command to all sessions before waiting for any, as they may enter one collective."""
    for session in sessions:
        session.settled.clear()
        session.commands.put(command)
    for session in sessions:
        session.settled.wait(_QUIET_SECONDS)


def _take_text(session: _Session) -> str:
    text, session.text = session.text, ""
    return text


def _attach(session: _Session, ask: Ask) -> bool:
    """Talks to one actor's pdb until it resumes or is detached. Returns False if input ends."""
    pause = session.pause
    text = f"Attached to {pause}.\n"
    while pause.id in _sessions and session.settled.is_set():
        command = ask(text + _take_text(session), f"({pause.actor} {pause.rank}) ")
        if command is None or command.strip() == "detach":
            return command is not None
        text = ""
        _command([session], command)
    status = "It is running, and is listed when it stops.\n" if pause.id in _sessions else ""
    ask(_take_text(session) + status, "")
    return True


def _select(actor: str, ranks: str) -> list[_Session]:
    """Returns the paused members of a mesh that `ranks` names, as in `0,2:6:2`."""
    parts = [[int(n) if n.strip() else None for n in part.split(":")] for part in ranks.split(",")]

    def is_named(rank: int) -> bool:
        slices = [slice(*part) for part in parts if len(part) > 1]
        return [rank] in parts or any(rank in range(sys.maxsize)[each] for each in slices)

    return [s for s in paused() if s.pause.actor == actor and is_named(s.pause.rank)]


def _listing() -> str:
    return "".join(f"{s.pause}\n" for s in paused()) or "No actor is paused.\n"


def run_debug_session(ask: Ask) -> None:
    """Reads and runs debugger commands, until no actor is paused or the person quits."""
    attached = None
    # An actor that was let go may have paused again already, as it does for a post-mortem.
    while len(waiting := paused()) == 1 and waiting[0] is not attached:
        if not _attach(attached := waiting[0], ask):
            return
    text = f"{_listing()}Type `help` for the commands.\n" if waiting else ""
    while waiting and paused():
        line = ask(text, "(debug) ")
        if line is None or (line := line.strip()) in ("quit", "q"):
            return
        text = ""
        if line in ("continue", "c"):
            _command(paused(), "continue")
        elif match := re.fullmatch(r"a(?:ttach)? +(.+) +(\d+)", line):
            if (found := _select(match[1], match[2])) and not _attach(found[0], ask):
                return
            text = ("" if found else "That actor is not paused.\n") + _listing()
        elif match := re.fullmatch(r"cast +(.+?) +ranks\(([\d,: ]+)\) +(.+)", line):
            try:
                found = _select(match[1], match[2])
            except (ValueError, TypeError):
                found = []
            for session in found:
                _take_text(session)
            _command(found, match[3])
            text = "".join(f"[{s.pause.actor} {s.pause.rank}] {s.text}" for s in found if s.text)
            if not found:
                text = "None of those is paused.\n"
        elif line:
            text = _listing() if line in ("list", "l") else _HELP
    ask(text or "No actor is paused.\n", "")


def open_console(address: str) -> tcp.ConnectionInfo:
    """Serves the console on a TCP port of `address`, and returns how to connect to it."""
    key = secrets.token_bytes(32)
    server = tcp.AuthenticatedServer(address, key, _serve)
    return tcp.ConnectionInfo(*server.server_address, key.hex())


def open_local_console() -> None:
    """Serves the console on a Unix socket that is named after our pid and admits only our user."""
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(_local_name(os.getpid()))
    except OSError:  # a program with the same pid in another container has the name
        listener.close()
        return
    listener.listen()

    def serve(connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            if _peer_user(connection) == os.getuid():
                _serve(connection)
            else:
                tcp.count_dropped("another user's connection")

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
            run_debug_session(ask)
        else:
            ask(describe_stacks(collect_stacks(current_runtime().hosts)), "")
        connection.sendall(b"null\n")
        lines.readline()  # waits for the client to close first


def attach_console(program: tcp.ConnectionInfo | int, purpose: Literal["debug", "stacks"]) -> None:
    """Connects this terminal to the console of a run, or of a plain program given by its pid."""
    if isinstance(program, tcp.ConnectionInfo):
        server = (program.address, program.port)
        connection = tcp.connect(server, bytes.fromhex(program.key), _CONNECT_SECONDS)
    else:
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(_local_name(program))
        if _peer_user(connection) != os.getuid():
            raise PermissionError("it belongs to another user")
    connection.settimeout(60)
    with connection, connection.makefile("r") as lines:
        connection.sendall(f"{purpose}\n".encode())
        while request := json.loads(lines.readline() or "null"):
            text, prompt = request
            answer = _ask_on_terminal(text, prompt)
            if prompt:
                connection.sendall(json.dumps(answer).encode() + b"\n")


def _ask_on_terminal(text: str, prompt: str) -> str | None:
    print(text, end="", flush=True)
    try:
        return input(prompt) if prompt else None
    except EOFError:
        return None


def debug() -> None:
    """Debugs the actors that wait at a breakpoint, from the REPL or notebook that spawned them."""
    with _at_terminal:
        run_debug_session(_ask_on_terminal)


def _announce_in_plain_program(pause: Pause) -> None:
    command = f"monarch-slurm debug {os.getpid()}"
    how = "monarch_slurm.actor.debug()" if is_interactive() else command
    if is_interactive() or not _has_terminal():
        print(f"{pause} is paused. Attach with: {how}", file=sys.stderr, flush=True)
    else:
        # Wait a moment, so that ranks which stop together are listed together.
        timer = threading.Timer(0.3, _debug_if_paused)
        timer.daemon = True
        timer.start()


def _debug_if_paused() -> None:
    with _at_terminal:
        if any_actor_paused():
            run_debug_session(_ask_on_terminal)


def _has_terminal() -> bool:
    try:
        return os.tcgetpgrp(sys.stdin.fileno()) == os.getpgrp()
    except (OSError, ValueError, AttributeError):
        return False
