"""A status as a table for people."""

import statistics
import textwrap
import time
from collections.abc import Iterable

from monarch_slurm import clock
from monarch_slurm.report.health import GpuHealth, NodeHealth
from monarch_slurm.report.status import QueueWait, Status
from monarch_slurm.report.wording import (
    describe_crash,
    describe_recovery,
    describe_straggler,
    format_duration,
    format_time,
)

_LISTED = 5
_NODES_LISTED = 3
_OLD_SECONDS = 60


def status_table(status: Status) -> str:
    """Return what `status` prints."""
    return format_rows(status_rows(status))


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
    state = str(status.state)
    if status.silent_seconds is not None:
        state += f" for {status.silent_seconds:.0f} s"
    rows = {
        "state": state,
        "waiting": status.waiting and _waiting(status.waiting),
        "waits for": "\n".join(_last_few([f"{o.dir} ({o.state})" for o in status.waiting_for])),
        "step": status.steps and f"{status.step} of {status.steps}",
        "time left": status.seconds_left
        and f"about {format_duration(status.seconds_left)} of training",
        "loss": status.loss is not None and f"{status.loss:.4f}",
        "validation loss": status.validation_loss is not None and f"{status.validation_loss:.4f}",
        "goodput": status.goodput is not None and f"{status.goodput:.0%}",
        "time": ", ".join(
            f"{name.replace('_', ' ')} {format_duration(spent)}"
            for name, spent in vars(status.seconds).items()
            if spent >= 1
        ),
        "job": status.job_id,
        "controller": status.controller
        and f"pid {status.controller.pid} on {status.controller.host}",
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
    return f"{reason}; expected {format_time(waiting.start_time)}" + (
        f", in {format_duration(left)}" if left >= 1 else ""
    )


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
