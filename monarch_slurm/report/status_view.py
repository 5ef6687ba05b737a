"""Shows a run's status as a table, once or redrawn by `status --watch` until the run ends."""

import signal
import statistics
import sys
import textwrap
import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence

from monarch_slurm.report.format import (
    describe_crash,
    describe_recovery,
    describe_straggler,
    format_duration,
    format_event,
    format_time,
    is_terminal,
    progress_bar,
    shorten,
)
from monarch_slurm.run.reconcile import poll_status
from monarch_slurm.run.state import RunState
from monarch_slurm.run.status import GpuHealth, NodeHealth, QueueWait, Status
from monarch_slurm.rundir import RunDir, clock
from monarch_slurm.rundir.logs import printable

_LISTED = 5
_NODES_LISTED = 3
_OLD_SECONDS = 60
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


def status_table(status: Status) -> str:
    """Return what `status` prints."""
    return printable(format_rows(status_rows(status)))


def format_rows(rows: dict[str, str]) -> str:
    """Align names and their values. This uses no rich, whose import would slow `status` down."""
    width = len("validation loss") + 2
    return "\n".join(
        name.ljust(width) + textwrap.indent(value, " " * width).lstrip()
        for name, value in rows.items()
    )


def status_rows(status: Status) -> dict[str, str]:
    """Return the table's values by name, without those that are empty."""
    hosts = list(dict.fromkeys(worker.host for worker in status.workers))
    silence, left, controller = status.silent_seconds, status.seconds_left, status.controller
    rows = {
        "state": status.state if silence is None else f"{status.state} for {silence:.0f} s",
        "waiting": status.waiting and _waiting(status.waiting),
        "waits for": "\n".join(_last_few([f"{o.dir} ({o.state})" for o in status.waiting_for])),
        "step": status.steps and f"{status.step} of {status.steps}",
        "time left": left and f"about {format_duration(left)} of training",
        "loss": status.loss is not None and f"{status.loss:.4f}",
        "validation loss": status.validation_loss is not None and f"{status.validation_loss:.4f}",
        "goodput": status.goodput is not None and f"{status.goodput:.0%}",
        "time": ", ".join(
            f"{name.replace('_', ' ')} {format_duration(spent)}"
            for name, spent in vars(status.seconds).items()
            if spent >= 1
        ),
        "job": status.job_id,
        "controller": controller and f"pid {controller.pid} on {controller.host}",
        "workers": hosts and f"{status.world_size} on {', '.join(_last_few(hosts))}",
        "GPUs": status.health and _health(status.health),
        "lost nodes": ", ".join(_last_few(status.lost_nodes)),
        "stragglers": "\n".join(_last_few([*map(describe_straggler, status.stragglers)])),
        "requeues": str(status.requeues),
        "recoveries": "\n".join(_last_few([*map(describe_recovery, status.recoveries)])),
        "checkpoints": ", ".join(_last_few([f"step {saved.step}" for saved in status.checkpoints])),
        "crashes": _crashes(status),
        "error" if status.finished else "last failure": status.error,
    }
    return {name: str(value) for name, value in rows.items() if value}


def _last_few(items: list[str]) -> list[str]:
    return [f"({len(items) - _LISTED} more)", *items[-_LISTED:]] if len(items) > _LISTED else items


def _crashes(status: Status) -> str:
    """Return a line for each crash, and the latest traceback unless the error shows it."""
    lines = _last_few([*map(describe_crash, status.crashes)])
    if status.crashes and status.crashes[-1].traceback not in (status.error or ""):
        lines.append(status.crashes[-1].traceback)
    return "\n".join(lines)


def _waiting(waiting: QueueWait) -> str:
    reason = f"Slurm's reason is {waiting.reason}" if waiting.reason else "Slurm gives no reason"
    if waiting.start_time is None:
        return f"{reason}; no start estimate yet"
    left = waiting.start_time - time.time()
    delay = f", in {format_duration(left)}" if left >= 1 else ""
    return f"{reason}; expected {format_time(waiting.start_time)}{delay}"


def summarize_health(health: GpuHealth) -> str:
    """Describe the GPUs of all nodes in one line, with the readings' age if they are old."""
    age = clock.now() - health.time
    when = f", as read {format_duration(age)} ago" if age > _OLD_SECONDS else ""
    return f"{len(health.nodes)} node(s){when}: {describe_health(_overall(health))}"


def _health(health: GpuHealth) -> str:
    """Describe all nodes in one line, and then the few that most need attention."""
    hosts = health.by_concern() if len(health.nodes) > 1 else []
    if len(hosts) > _NODES_LISTED:
        busy = {h: n.utilization for h, n in health.nodes.items() if n.utilization is not None}
        idlest = [min(busy, key=busy.__getitem__)] if len(set(busy.values())) > 1 else []
        hosts = list(dict.fromkeys([*hosts[: _NODES_LISTED - len(idlest)], *idlest]))
    lines = [f"{host}: {describe_health(health.nodes[host])}" for host in hosts]
    if hosts and (more := sum(bool(n.errors) for h, n in health.nodes.items() if h not in hosts)):
        lines.append(f"({more} more with errors; see --json)")
    return "\n".join([summarize_health(health), *lines])


def _overall(health: GpuHealth) -> NodeHealth:
    def combine(name: str, values: Iterable[float | None]) -> float | None:
        if not (known := [value for value in values if value is not None]):
            return None
        if name in ("utilization", "memory_activity"):
            return statistics.fmean(known)
        return max(known) if name == "temperature_celsius" else sum(known)

    nodes = [vars(node) for node in health.nodes.values()]
    return NodeHealth(**{name: combine(name, (node[name] for node in nodes)) for name in nodes[0]})


def describe_health(node: NodeHealth) -> str:
    """Describe the readings of a node's GPUs in one line."""
    used, total, watts = node.memory_used_bytes, node.memory_total_bytes, node.power_watts
    errors = " and ".join(f"{count:.0f} {kind}" for kind, count in node.errors.items())
    parts = [
        errors and f"{errors} error(s)",
        node.utilization is not None and f"{node.utilization:.0f}% busy",
        used is not None and total and f"{used / total:.0%} memory",
        node.temperature_celsius is not None and f"{node.temperature_celsius:.0f} C",
        watts is not None and (f"{watts:.0f} W" if watts < 1000 else f"{watts / 1000:.1f} kW"),
    ]
    return ", ".join(str(part) for part in parts if part) or "no readings"


def watch(rundir: RunDir) -> Status:
    """Show a run until it ends. Print its last status as a plain table, and return that status."""
    status = _watch_on_screen(rundir) if is_terminal() else _watch_in_lines(rundir)
    print(status_table(status))
    return status


def _new_event_lines(run_state: RunState, rundir: RunDir) -> list[str]:
    return [line for _, event in run_state.update(rundir) if (line := format_event(event))]


def _watch_in_lines(rundir: RunDir) -> Status:
    """For a pipe or a file, print each event and change of state, and sometimes the progress."""
    run_state, shown, shown_at = RunState.read_cached(rundir), None, 0.0
    for status in poll_status(rundir, _REDRAW_SECONDS):
        lines = _new_event_lines(run_state, rundir)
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
    run_state, recent = RunState(), deque[str](maxlen=_RECENT_EVENTS)
    try:
        with live:
            for status in poll_status(rundir, _REDRAW_SECONDS):
                recent += _new_event_lines(run_state, rundir)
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
    rows = status_rows(status)
    head = [f"{status.name}: {rows.pop('state')}"]
    if step := rows.pop("step", None):
        share = f" {status.step / status.steps:.0%}, step {step}"
        bar = progress_bar(status.step, status.steps, min(columns - len(share) - 3, 60))
        head.append(bar + share)
    if status.recoveries:
        latest = rows["recoveries"].splitlines()[-1]
        rows["recoveries"] = f"{len(status.recoveries)}; the last: {latest}"
    if status.crashes:
        rows["crashes"] = f"{len(status.crashes)}; the last: {describe_crash(status.crashes[-1])}"
    if status.health:  # The nodes have lines of their own below.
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
    return [shorten(line.rstrip(), columns - 1) for line in lines]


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
