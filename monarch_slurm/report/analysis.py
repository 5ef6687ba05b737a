"""Analyses a run for its report: where its GPU-hours went, and what to change.

Advice is given only where the run's own measurements support it.
"""

import math
import statistics
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from monarch_slurm.report.format import format_duration
from monarch_slurm.run.state import RunState
from monarch_slurm.run.status import Status, read_status
from monarch_slurm.run.timeline import GenerationSpan, JobUsage, NodeFault
from monarch_slurm.rundir import RunDir, clock

_MIN_GAIN = 0.01
"""The least gain worth advice, as a share of the time that the run held its nodes."""
_MIN_FAULTS = 2
_LONG_RUN_SECONDS = 24 * 3600
_HARDWARE = {
    "node_lost": "lost",
    "gpu_fault": "GPU fault",
    "gpu_errors": "GPU errors",
    "gpu_missing": "GPU missing",
    "gpu_not_freed": "GPU memory not freed",
    "failed_check": "failed the quick check",
    "failed_read": "misread a checkpoint",
    "corruption": "corrupt state",
    "straggler": "slow",
}
_PERHAPS_HARDWARE = {"worker_died": "a worker died", "hang": "hung"}
_MIN_FAILURES_OF_NODE = 3


@dataclass(frozen=True)
class RunAnalysis:
    """A run's status and timeline, from its first launch until it ended, or until now."""

    status: Status
    run_state: RunState
    began: float
    ended: float
    spans: list[GenerationSpan]
    faults: list[NodeFault]
    jobs: list[JobUsage]

    @classmethod
    def of(cls, rundir: RunDir, status: Status | None = None) -> "RunAnalysis":
        status = status or read_status(rundir)
        run_state = RunState.read(rundir)
        ended = max(run_state.last_time if status.finished else clock.now(), run_state.last_time)
        timeline = run_state.timeline
        began = timeline.began or ended
        jobs = timeline.jobs_with(run_state.ledger.totals(rundir.read_progress(), ended))
        return cls(status, run_state, began, ended, timeline.spans(ended), timeline.faults, jobs)

    @property
    def unit(self) -> str:
        """What `hours` counts. For a program it is nodes, as its processes are unknown to us."""
        generation = self.run_state.last_generation
        if generation is None or generation.guest == "program":
            return "node"
        return "worker" if generation.device == "cpu" else "GPU"

    @property
    def allocated_seconds(self) -> float:
        return float(sum(vars(self.status.seconds).values()) - self.status.seconds.queue)

    def hours(self) -> dict[str, float]:
        """Return the hours by what they were spent on. Spare and lost nodes count as `idle`."""
        usual = max((job.workers_per_node for job in self.jobs), default=0) or 1
        spent: dict[str, float] = defaultdict(float)
        for job in self.jobs:
            each = 1 if self.unit == "node" else job.workers_per_node or usual
            for name, seconds in job.node_seconds.items():
                spent[name] += each * seconds / 3600
        breakdown = vars(self.status.seconds)
        parts = {name: breakdown[name] for name in ("training", "saving", "redone")}
        scale = spent["working"] / (sum(parts.values()) or 1)
        hours = {name: seconds * scale for name, seconds in parts.items()}
        if spent["user_code"]:  # Without a Loop, training cannot be told from the rest.
            hours = (hours if spent["working"] else {}) | {"user_code": spent["user_code"]}
        return hours | {name: spent[name] for name in ("startup", "detection", "recovery", "idle")}


@dataclass(frozen=True)
class Advice:
    """One recommendation, with the overrides that carry it out."""

    title: str
    reason: str
    override: str | None = None
    items: list[str] = field(default_factory=list)


def advise(analysis: RunAnalysis) -> list[Advice]:
    """Return the changes that the run's own figures call for."""
    rules = (_checkpoint_interval, _more_spares, _fewer_spares, _nodes_to_report)
    return [advice for rule in rules if (advice := rule(analysis))]


def _checkpoint_interval(analysis: RunAnalysis) -> Advice | None:
    """Advise Young's interval, which weighs a save's cost against the work that a fault undoes."""
    spent, saves = analysis.status.seconds, analysis.run_state.save_seconds
    working = spent.training + spent.saving + spent.redone
    if len(saves) < 2 or not working:
        return None
    length = statistics.median(saves)
    # Training goes on while a save is written, and `saving` has other waits in it too.
    cost = min(spent.saving / len(saves), length)
    interval, returns = working / len(saves), analysis.run_state.timeline.returns_to_disk
    # With too few faults to give a rate, assume one more, and never advise saving more often.
    between = working / (returns if returns >= _MIN_FAULTS else returns + 1)
    best = float(f"{max(math.sqrt(2 * cost * between), 2 * length, 1):.2g}")
    gain = (cost / interval + interval / 2 / between) - (cost / best + best / 2 / between)
    is_founded = best > interval or (returns >= _MIN_FAULTS and spent.redone > 0)
    if gain < _MIN_GAIN or 0.5 < best / interval < 2 or not is_founded:
        return None
    overhead = (spent.saving + spent.redone) / working
    return Advice(
        f"Save {'less' if best > interval else 'more'} often: every {format_duration(best)}",
        f"The run saved every {format_duration(interval)}, and a save held up training for at most "
        f"{cost:.2g} s. {returns} recoveries in {format_duration(working)} went back to a "
        f"checkpoint, and {format_duration(spent.redone)} of work was redone. By Young's formula "
        f"the change would gain about {min(gain, overhead):.0%} of the time.",
        f"checkpoint.every_seconds={best:.0f} checkpoint.every_steps=null",
    )


def _more_spares(analysis: RunAnalysis) -> Advice | None:
    """Advise one more spare if it costs fewer node-hours than the requeues that it would avoid."""
    waits = [
        recovery.seconds
        for recovery in analysis.run_state.recoveries
        if recovery.action == "requeue" and recovery.cause in _HARDWARE and recovery.seconds
    ]
    if not waits or not analysis.jobs:
        return None
    job, held = analysis.jobs[-1], analysis.allocated_seconds
    lost = sum(waits) * (job.nodes - job.spares)
    if lost <= held:
        return None
    return Advice(
        "Add a spare node",
        f"{len(waits)} fault(s) of a node ended in a requeue. That held up training for "
        f"{format_duration(sum(waits))}, or {lost / 3600:,.1f} node-hours. "
        f"One more spare would have cost {held / 3600:,.1f} node-hours.",
        f"cluster.spare_nodes={job.spares + 1}",
    )


def _fewer_spares(analysis: RunAnalysis) -> Advice | None:
    """For a long run, advise holding only one spare more than any of its jobs has used."""
    if not analysis.jobs or (held := analysis.allocated_seconds) < _LONG_RUN_SECONDS:
        return None
    job = analysis.jobs[-1]
    most_used = max(len(each.used) - (each.nodes - each.spares) for each in analysis.jobs)
    keep = max(most_used, 0) + 1
    if (job.spares - keep) / job.nodes < _MIN_GAIN:
        return None
    cost = (job.spares - keep) * held / 3600
    return Advice(
        "Hold fewer spare nodes",
        f"In {format_duration(held)}, no job called on more than {keep - 1} of its "
        f"{job.spares} spares. Holding {keep} would have saved {cost:,.0f} node-hours.",
        f"cluster.spare_nodes={keep}",
    )


def _nodes_to_report(analysis: RunAnalysis) -> Advice | None:
    """List faulty nodes. Deaths and hangs may be bugs, so they count only if most hit one node."""
    signs: dict[str, Counter[str]] = defaultdict(Counter)
    failures = Counter(fault.host for fault in analysis.faults if fault.cause in _PERHAPS_HARDWARE)
    hosts = {host for span in analysis.spans for host in span.generation.hosts}
    for fault in analysis.faults:
        count = failures[fault.host]
        stands_out = count >= _MIN_FAILURES_OF_NODE and count > failures.total() * 2 / 3
        meanings = _HARDWARE | _PERHAPS_HARDWARE if stands_out and len(hosts) > 1 else _HARDWARE
        if fault.host and fault.cause in meanings:
            signs[fault.host][meanings[fault.cause]] += 1
    for host, node in (analysis.status.health.nodes if analysis.status.health else {}).items():
        if node.uncorrectable_errors:
            signs[host]["uncorrectable GPU errors"] = int(node.uncorrectable_errors)
    if not signs:
        return None
    worst = sorted(signs, key=lambda host: -signs[host].total())
    items = [
        f"{host}: {', '.join(f'{sign} ({count})' for sign, count in signs[host].most_common())}"
        for host in worst
    ]
    # A node that never joined may be known only as "node number 3".
    named = [host for host in worst if " " not in host] if analysis.status.job_id else []
    repeated = [host for host in named if signs[host].total() > 1]
    reason = "These showed signs of trouble of their own."
    if repeated:
        reason += (
            " Until they are mended, keep jobs off those that did so more than once,"
            " and any that you exclude already."
        )
    override = f"slurm.extra.exclude={','.join(repeated)}" if repeated else None
    return Advice(f"Report {len(signs)} node(s) to the administrators", reason, override, items)
