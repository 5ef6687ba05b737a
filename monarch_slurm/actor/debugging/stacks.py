"""Collects the Python stacks of all procs, and groups the ranks whose stacks are the same."""

import contextlib
import linecache
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass

from monarch_slurm.actor.calls import run_on_hosts
from monarch_slurm.actor.failure import PACKAGE_FOLDER
from monarch_slurm.actor.host.linux import process_state
from monarch_slurm.actor.host.output import format_ranks
from monarch_slurm.actor.host.process import STACK_SIGNAL, Child
from monarch_slurm.actor.host.relay import current_relay
from monarch_slurm.actor.runtime import current_runtime
from monarch_slurm.actor.transport.messages import ProcId

_ANSWER_SECONDS = 1
_HOST_SECONDS = 10
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_INTERNAL_FILES = re.compile(
    re.escape(PACKAGE_FOLDER)
    + r"|<frozen runpy>|.*/(bdb|pdb|cmd|threading|selectors|socket|queue)\.py$"
    + r"|.*/(asyncio/\w+|futures/thread)\.py$"
)


@dataclass(frozen=True)
class Stack:
    """The formatted stacks of one proc's threads."""

    label: str
    rank: int
    host: str
    text: str


def collect_stacks(hosts: Iterable[int]) -> list[Stack]:
    """Returns the stacks of these hosts' procs. A host that does not answer in time is left out."""
    asked = run_on_hosts(hosts, _stacks_of_host)
    deadline = time.monotonic() + _HOST_SECONDS
    stacks = []
    for future in asked.values():
        with contextlib.suppress(TimeoutError, RuntimeError):
            stacks += future.get(max(deadline - time.monotonic(), 0))
    return stacks


def describe_stacks(stacks: list[Stack]) -> str:
    """Groups equal stacks and formats the largest group first, so that outliers print last."""
    groups: dict[tuple[str, str], list[Stack]] = {}
    for stack in stacks:
        groups.setdefault((stack.label, stack.text), []).append(stack)
    blocks = []
    for (label, text), members in sorted(groups.items(), key=lambda group: -len(group[1])):
        hosts = list(dict.fromkeys(member.host for member in members))
        where = ", ".join(hosts) if len(hosts) <= 4 else f"{len(hosts)} hosts"
        who = format_ranks(label, {member.rank for member in members})
        blocks.append(f"{who} on {where}:\n{text}")
    return "\n".join(blocks) or "No worker is running.\n"


def _stacks_of_host() -> list[Stack]:
    host_name, children = current_runtime().host_name, list(current_relay().children().values())
    for child in children:
        with contextlib.suppress(OSError):
            os.ftruncate(child.stack_file, 0)
            os.lseek(child.stack_file, 0, os.SEEK_SET)
            child.send_signal(STACK_SIGNAL)
    deadline = time.monotonic() + _ANSWER_SECONDS
    dumps, earlier = [""] * len(children), None
    while (dumps != earlier or not all(dumps)) and time.monotonic() < deadline:
        time.sleep(0.02)
        earlier, dumps = dumps, [_read_dump(child) for child in children]
    return [
        Stack(child.label, child.rank, host_name, _tidy(dump) if dump else _silence(child))
        for child, dump in zip(children, dumps, strict=True)
    ]


def _read_dump(child: Child) -> str:
    try:
        return os.pread(child.stack_file, 1024 * 1024, 0).decode(errors="replace")
    except OSError:
        return ""


def _silence(child: Child) -> str:
    if state := {"T": "stopped", "D": "stuck in I/O"}.get(process_state(child.process.pid) or ""):
        return f"  no answer: the kernel shows the process as {state}\n"
    return "  no answer: the process is starting or ending\n"


def stopped_procs() -> list[ProcId]:
    """Returns this host's procs that a signal has suspended. Call it in the relay."""
    host, children = current_runtime().host, current_relay().children().items()
    return [(host, name) for name, child in children if process_state(child.process.pid) == "T"]


def _tidy(dump: str) -> str:
    """Formats the threads that are in the user's code, the main one first, innermost call last."""
    threads = []
    for block in reversed(dump.split("\n\n")):
        frames = [frame for frame in _FRAME.findall(block) if not _INTERNAL_FILES.match(frame[0])]
        if frames:
            lines = [f'  File "{path}", line {line}, in {name}\n' for path, line, name in frames]
            source = linecache.getline(frames[0][0], int(frames[0][1])).strip()
            threads.append("".join(reversed(lines)) + (f"    {source}\n" if source else ""))
    return "  and on another thread:\n".join(dict.fromkeys(threads)) or "  waiting for a message\n"
