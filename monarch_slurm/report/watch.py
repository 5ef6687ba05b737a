"""`status --watch`: the status, the nodes and the latest events, redrawn until the run ends."""

import signal
import sys
import time
from collections import Counter, deque
from collections.abc import Sequence

from monarch_slurm.report.digest import Digest
from monarch_slurm.report.logs import printable
from monarch_slurm.report.polling import poll_status
from monarch_slurm.report.status import Status
from monarch_slurm.report.table import (
    describe_health,
    format_rows,
    status_rows,
    status_table,
    summarize_health,
)
from monarch_slurm.report.wording import describe_crash, format_event, is_terminal, progress_bar
from monarch_slurm.rundir import RunDir

_REDRAW_SECONDS = 1
_PLAIN_SECONDS = 10
_RECENT_EVENTS = 100
_MIN_EVENT_LINES = 4
_ROWS_TO_DROP = (
    "last failure",
    "controller",
    "requeues",
    "checkpoints",
    "stragglers",
    "time",
    "job",
    "GPUs",
)
"""The rows that `--watch` leaves out, in this order, when the screen is too small."""


def watch(rundir: RunDir) -> Status:
    """Show a run until it ends. Print its last status as a plain table, and return that status."""
    status = _watch_on_screen(rundir) if is_terminal() else _watch_in_lines(rundir)
    print(printable(status_table(status)))
    return status


def _new_event_lines(digest: Digest, rundir: RunDir) -> list[str]:
    return [line for _, event in digest.advance(rundir) if (line := format_event(event))]


def _watch_in_lines(rundir: RunDir) -> Status:
    """For a pipe or a file, print each event and change of state, and sometimes the progress."""
    digest, shown, shown_at = Digest.read(rundir), None, 0.0
    for status in poll_status(rundir, _REDRAW_SECONDS):
        lines = _new_event_lines(digest, rundir)
        situation = (status.state, status.waiting, status.waiting_for)
        is_due = status.state == "running" and time.monotonic() - shown_at > _PLAIN_SECONDS
        if (situation != shown or is_due) and not status.finished:
            rows = status_rows(status)
            names = ("step", "loss", "time left", "waiting", "waits for")
            figures = [f"{name}: {rows[name]}" for name in names if name in rows]
            lines.append(", ".join([rows["state"], *figures]))
            shown, shown_at = situation, time.monotonic()
        for line in lines:
            print(printable(line), flush=True)
    return status


def _watch_on_screen(rundir: RunDir) -> Status:
    """Redraw on the alternate screen. The terminal is restored on SIGTERM and on Ctrl-Z."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    live = Live(console=Console(), screen=True, auto_refresh=False)

    def suspend(*_: object) -> None:
        live.stop()
        signal.raise_signal(signal.SIGSTOP)
        live.start(refresh=True)

    earlier = {
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number)),
        signal.SIGTSTP: signal.signal(signal.SIGTSTP, suspend),
    }
    digest, recent = Digest(), deque[str](maxlen=_RECENT_EVENTS)
    try:
        with live:
            for status in poll_status(rundir, _REDRAW_SECONDS):
                recent += _new_event_lines(digest, rundir)
                lines = frame(status, [*recent], *live.console.size)
                # During a redraw, rich would hold back what `suspend` writes.
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
                live.update(Text("\n".join(lines)), refresh=True)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    return status


def frame(status: Status, recent: Sequence[str], columns: int, height: int) -> list[str]:
    """Lay out one screen of `--watch`: at most `height` lines, each narrower than `columns`."""
    from rich.cells import set_cell_size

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
    for name in _ROWS_TO_DROP:
        if len(head) + len(format_rows(rows).splitlines()) + _MIN_EVENT_LINES + 4 > height:
            rows.pop(name, None)
    lines = [*head, "", *format_rows(rows).splitlines()]
    room = height - len(lines)
    lines += _node_lines(status, min(room - _MIN_EVENT_LINES - 2, room // 2))
    if recent and (room := height - len(lines) - 1) > 0:
        lines += ["", *(event.splitlines()[0] for event in recent[-room:])]
    lines = [printable(line).replace("\t", " ").replace("\r", " ") for line in lines[:height]]
    return [set_cell_size(line, columns - 1).rstrip() for line in lines]


def _node_lines(status: Status, room: int) -> list[str]:
    """List the nodes in up to `room` lines: lost ones first, then by their GPUs' health."""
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
    if shown != hosts:
        lines.append(f"({len(hosts) - len(shown)} more nodes)")
    return lines
