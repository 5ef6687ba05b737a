"""The actors that wait at a breakpoint, and the conversation in which a person debugs them."""

import contextlib
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

from monarch_slurm.actor.calls import run_on_procs
from monarch_slurm.actor.messages import ProcId

_QUIET_SECONDS = 2
_HELP = """\
list                            the actors that are paused
attach ACTOR RANK               debug one with pdb, until `detach` or `continue`
cast ACTOR ranks(0,2:4) CMD     run a pdb command in several
continue                        let all go on
quit                            leave them paused
"""

Ask = Callable[[str, str], str | None]
"""Shows a text and a prompt, and returns the answer. With no prompt, or at the end, None."""


@dataclass(frozen=True)
class Pause:
    id: str
    proc: ProcId
    actor: str
    rank: int
    host: str
    where: str

    def __str__(self) -> str:
        return describe(self)


@dataclass
class _Session:
    pause: Pause
    text: str = ""
    commands: SimpleQueue[str] = field(default_factory=SimpleQueue)
    settled: threading.Event = field(default_factory=threading.Event)
    """Set while it waits for a command, and once it has gone on."""


_sessions: dict[str, _Session] = {}


def announce_on_stderr(pause: Pause) -> None:
    print(f"{describe(pause)} is paused.", file=sys.stderr, flush=True)


announce: Callable[[Pause], None] = announce_on_stderr


def set_pause_handler(handler: Callable[[Pause], None]) -> None:
    """Sets the function that tells the user when an actor has stopped at a breakpoint."""
    global announce
    announce = handler


def describe(pause: Pause) -> str:
    return f"{pause.actor} {pause.rank} on {pause.host} at {pause.where}"


def any_actor_paused() -> bool:
    return bool(_sessions)


def next_command(pause: Pause, text: str) -> str:
    """Called for a paused actor. Returns when a person has typed a command for it."""
    is_new = pause.id not in _sessions
    session = _sessions.setdefault(pause.id, _Session(pause))
    session.pause, session.text = pause, session.text + text
    session.settled.set()
    if is_new:
        announce(pause)
    return session.commands.get()


def resumed(pause_id: str, text: str) -> None:
    if session := _sessions.pop(pause_id, None):
        session.text += text
        session.settled.set()
        session.commands.put("continue")  # frees the thread that waited for a dead actor


def paused() -> list[_Session]:
    """Less those whose process has ended."""
    for session, probe in [
        (s, run_on_procs([s.pause.proc], bool)) for s in list(_sessions.values())
    ]:
        with contextlib.suppress(TimeoutError):
            if probe.exception(_QUIET_SECONDS):
                resumed(session.pause.id, "The process has ended.\n")
    waiting = [session for session in list(_sessions.values()) if session.settled.is_set()]
    return sorted(waiting, key=lambda session: (session.pause.actor, session.pause.rank))


def _command(sessions: list[_Session], command: str) -> None:
    """All get it before any is waited for, as they may step into one collective."""
    for session in sessions:
        session.settled.clear()
        session.commands.put(command)
    for session in sessions:
        session.settled.wait(_QUIET_SECONDS)


def _take_text(session: _Session) -> str:
    text, session.text = session.text, ""
    return text


def _attach(session: _Session, ask: Ask) -> bool:
    """False at the end of the input."""
    pause = session.pause
    text = f"Attached to {describe(pause)}.\n"
    while pause.id in _sessions and session.settled.is_set():
        command = ask(text + _take_text(session), f"({pause.actor} {pause.rank}) ")
        if command is None or command.strip() == "detach":
            return command is not None
        text = ""
        _command([session], command)
    is_running = pause.id in _sessions
    ask(_take_text(session) + "It is running, and is listed when it stops.\n" * is_running, "")
    return True


def _select(actor: str, ranks: str) -> list[_Session]:
    """`ranks` is as in `0,2:6:2`."""
    spans = [[int(n) if n.strip() else None for n in part.split(":")] for part in ranks.split(",")]
    return [
        session
        for session in paused()
        if session.pause.actor == actor
        and any(
            span == [session.pause.rank]
            if len(span) == 1
            else session.pause.rank in range(sys.maxsize)[slice(*span)]
            for span in spans
        )
    ]


def _listing() -> str:
    return "".join(f"{describe(s.pause)}\n" for s in paused()) or "No actor is paused.\n"


def converse(ask: Ask) -> None:
    """Returns when no actor is paused, or the person leaves."""
    if len(waiting := paused()) == 1 and not _attach(waiting[0], ask):
        return
    text = _listing() + "Type `help` for the commands.\n" * bool(paused())
    while paused():
        line = ask(text, "(debug) ")
        if line is None or (line := line.strip()) in ("quit", "q"):
            return
        text = ""
        if line in ("continue", "c"):
            _command(paused(), "continue")
        elif match := re.fullmatch(r"a(?:ttach)? +(.+) +(\d+)", line):
            if (found := _select(match[1], match[2])) and not _attach(found[0], ask):
                return
            text = "That actor is not paused.\n" * (not found) + _listing()
        elif match := re.fullmatch(r"cast +(.+?) +ranks\(([\d,: ]+)\) +(.+)", line):
            try:
                found = _select(match[1], match[2])
            except (ValueError, TypeError):
                found = []
            for session in found:
                _take_text(session)
            _command(found, match[3])
            text = "".join(f"[{s.pause.actor} {s.pause.rank}] {s.text}" for s in found if s.text)
            text += "None of those is paused.\n" * (not found)
        elif line:
            text = _listing() if line in ("list", "l") else _HELP
    ask(text or "No actor is paused.\n", "")
