"""`status --watch`: the status, the nodes and the latest events, redrawn until the run ends."""

import contextlib
import shutil
import signal
import sys
import time
import unicodedata
from collections import Counter, deque
from collections.abc import Iterator, Sequence

from monarch_slurm.report.digest import Digest
from monarch_slurm.report.logs import printable
from monarch_slurm.report.polling import statuses
from monarch_slurm.report.status import Status
from monarch_slurm.report.table import (
    describe_health,
    format_rows,
    status_rows,
    status_table,
    summarize_health,
)
from monarch_slurm.report.wording import describe_crash, narrate, progress_bar
from monarch_slurm.rundir import RunDir

_REDRAW_SECONDS = 1
_PLAIN_SECONDS = 10
_RECENT_EVENTS = 100
_LEAST_EVENTS = 4
_SHED_IN_ORDER = (
    "last failure",
    "controller",
    "requeues",
    "checkpoints",
    "stragglers",
    "time",
    "job",
    "GPUs",
)


def watch(rundir: RunDir, *, is_terminal: bool) -> Status:
    """Returns the last status, which it leaves on the screen as a plain table."""
    status = _watch_on_screen(rundir) if is_terminal else _watch_in_lines(rundir)
    print(printable(status_table(status)))
    return status


def _news(digest: Digest, rundir: RunDir) -> list[str]:
    return [line for _, event in digest.advance(rundir) if (line := narrate(event))]


def _watch_in_lines(rundir: RunDir) -> Status:
    digest, shown, shown_at = Digest.read(rundir), None, 0.0
    for status in statuses(rundir, _REDRAW_SECONDS):
        lines = _news(digest, rundir)
        standing = (status.state, status.waiting, status.waiting_for)
        is_due = status.state == "running" and time.monotonic() - shown_at > _PLAIN_SECONDS
        if (standing != shown or is_due) and not status.finished:
            rows = status_rows(status)
            names = ("step", "loss", "time left", "waiting", "waits for")
            figures = [f"{name}: {rows[name]}" for name in names if name in rows]
            lines.append(", ".join([rows["state"], *figures]))
            shown, shown_at = standing, time.monotonic()
        for line in lines:
            print(printable(line), flush=True)
    return status


def _watch_on_screen(rundir: RunDir) -> Status:
    digest, recent = Digest(), deque[str](maxlen=_RECENT_EVENTS)
    with _whole_screen():
        for status in statuses(rundir, _REDRAW_SECONDS):
            recent += _news(digest, rundir)
            lines = frame(status, [*recent], *shutil.get_terminal_size())
            sys.stdout.write("\x1b[H" + "\x1b[K\n".join(lines) + "\x1b[J")
            sys.stdout.flush()
    return status


@contextlib.contextmanager
def _whole_screen() -> Iterator[None]:
    """The alternate screen, with no cursor. The terminal is given back on SIGTERM and Ctrl-Z."""

    def switch(is_on: bool) -> None:
        with contextlib.suppress(OSError), open(sys.stdout.fileno(), "w", closefd=False) as screen:
            screen.write("\x1b[?1049h\x1b[?25l" if is_on else "\x1b[?25h\x1b[?1049l")

    def suspend(*_: object) -> None:
        switch(False)
        signal.raise_signal(signal.SIGSTOP)
        switch(True)

    earlier = {
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number)),
        signal.SIGTSTP: signal.signal(signal.SIGTSTP, suspend),
    }
    try:
        switch(True)
        yield
    finally:
        switch(False)
        for number, handler in earlier.items():
            signal.signal(number, handler)


def frame(status: Status, recent: Sequence[str], columns: int, height: int) -> list[str]:
    """At most `height` lines, each narrower than `columns`."""
    rows = status_rows(status)
    head = [f"{status.name}: {rows.pop('state')}"]
    if step := rows.pop("step", None):
        share = f" {status.step / status.steps:.0%}, step {step}"
        head.append(progress_bar(status.step, status.steps, min(columns - len(share) - 3, 60)))
        head[-1] += share
    if status.recoveries:
        latest = rows["recoveries"].splitlines()[-1]
        rows["recoveries"] = f"{len(status.recoveries)}; the last: {latest}"
    if status.crashes:
        rows["crashes"] = f"{len(status.crashes)}; the last: {describe_crash(status.crashes[-1])}"
    if status.health:  # the nodes have lines of their own below
        rows["GPUs"] = summarize_health(status.health)
    for name in _SHED_IN_ORDER:
        if len(head) + len(format_rows(rows).splitlines()) + _LEAST_EVENTS + 4 > height:
            rows.pop(name, None)
    lines = [*head, "", *format_rows(rows).splitlines()]
    room = height - len(lines)
    lines += _nodes(status, min(room - _LEAST_EVENTS - 2, room // 2))
    if recent and (room := height - len(lines) - 1) > 0:
        lines += ["", *(told.splitlines()[0] for told in recent[-room:])]
    return [_clipped(printable(line), columns - 1) for line in lines[:height]]


def _nodes(status: Status, room: int) -> list[str]:
    """Lost nodes first, then those whose GPUs most need a look."""
    workers = Counter(worker.host for worker in status.workers)
    health = status.health.nodes if status.health and workers else {}
    ordered = status.health.by_concern() if status.health and workers else []
    hosts = list(dict.fromkeys([*status.lost_nodes, *ordered, *workers]))
    if room < 2 or not hosts:
        return []
    shown = hosts if len(hosts) <= room else hosts[: room - 1]
    width = max(15, *map(len, shown)) + 2
    lines = [""]
    for host in shown:
        role = f"{workers[host]} worker(s)" if workers[host] else "spare"
        if host in status.lost_nodes:
            role = "lost"
        elif host in health:
            role += f", {describe_health(health[host])}"
        lines.append(host.ljust(width) + role)
    return lines + [f"({len(hosts) - len(shown)} more nodes)"] * (shown != hosts)


def _clipped(line: str, columns: int) -> str:
    line, used = line.replace("\t", " ").replace("\r", " "), 0
    for index, letter in enumerate(line):
        used += 2 if unicodedata.east_asian_width(letter) in "WF" else 1
        if used > columns:
            return line[:index]
    return line
