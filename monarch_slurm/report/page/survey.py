"""A run's whole past, for its report: who worked when, what went wrong, and what that cost."""

from collections import defaultdict
from dataclasses import dataclass, field

from monarch_slurm import clock, events
from monarch_slurm.events import Event
from monarch_slurm.report.accounts import TimeLedger
from monarch_slurm.report.history import RunState
from monarch_slurm.report.status import Status, read_status
from monarch_slurm.rundir import Progress, RunDir

_ENDS_OF_WORK = (
    events.Failed,
    events.Drained,
    events.Paused,
    events.Restarted,
    events.Requeued,
    events.Finished,
    events.Launched,
    events.JobStarted,
    events.GenerationStarted,
)


@dataclass
class GenerationSpan:
    """The time for which a generation worked."""

    generation: events.GenerationStarted
    end: float


@dataclass(frozen=True)
class Incident:
    time: float
    host: str | None
    cause: str
    """That of a failure, or `gpu_errors` or `straggler`."""
    detail: str


@dataclass
class JobUsage:
    nodes: int
    workers_per_node: int = 0
    """0 until its first generation."""
    spares: int = 0
    used: set[int] = field(default_factory=set)
    node_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By the ledger's headings, and `idle`."""


@dataclass(frozen=True)
class RunAnalysis:
    status: Status
    history: RunState
    began: float
    ended: float
    spans: list[GenerationSpan]
    faults: list[Incident]
    jobs: list[JobUsage]

    @classmethod
    def of(cls, rundir: RunDir, status: Status | None = None) -> "RunAnalysis":
        status = status or read_status(rundir)
        history = RunState.read(rundir)
        past = [event for _, event in history.record.entries]
        ended = max(history.last_time if status.finished else clock.now(), history.last_time)
        began = past[0].time if past else ended
        jobs = _jobs(past, rundir.read_progress(), ended)
        return cls(status, history, began, ended, _spells(past, ended), _faults(past), jobs)

    @property
    def unit(self) -> str:
        """What `hours` counts. A program's own processes are unknown to us."""
        generation = self.history.last_generation
        if generation is None or generation.guest == "program":
            return "node"
        return "worker" if generation.device == "cpu" else "GPU"

    @property
    def allocated_seconds(self) -> float:
        return float(sum(vars(self.status.seconds).values()) - self.status.seconds.queue)

    def hours(self) -> dict[str, float]:
        """Under the headings of the run's account. Nodes that stood by or were lost are `idle`."""
        usual = max((job.workers_per_node for job in self.jobs), default=0) or 1
        spent: dict[str, float] = defaultdict(float)
        for job in self.jobs:
            each = 1 if self.unit == "node" else job.workers_per_node or usual
            for name, seconds in job.node_seconds.items():
                spent[name] += each * seconds / 3600
        account = self.status.seconds
        parts = {"training": account.training, "saving": account.saving, "redone": account.redone}
        scale = spent["working"] / (sum(parts.values()) or 1)
        hours = {name: seconds * scale for name, seconds in parts.items()}
        if spent["user_code"]:  # without a Loop, training cannot be told from the rest
            hours = (hours if spent["working"] else {}) | {"user_code": spent["user_code"]}
        return hours | {name: spent[name] for name in ("startup", "detection", "recovery", "idle")}


def _spells(past: list[Event], now: float) -> list[GenerationSpan]:
    spells: list[GenerationSpan] = []
    is_open = False
    for event in past:
        if is_open and isinstance(event, _ENDS_OF_WORK):
            unnoticed = event.unnoticed if isinstance(event, events.Failed) else 0
            spells[-1].end = max(event.time - unnoticed, spells[-1].generation.time)
            is_open = False
        if isinstance(event, events.GenerationStarted):
            spells.append(GenerationSpan(event, now))
            is_open = True
    return spells


def _faults(past: list[Event]) -> list[Incident]:
    """A node's loss and the failure that it brings are one fault."""
    faults: list[Incident] = []
    lost: dict[str | None, int] = {}
    for event in past:
        match event:
            case events.NodeLost():
                lost[event.host] = len(faults)
                faults.append(Incident(event.time, event.host, "node_lost", event.reason))
            case events.Failed():
                fault = Incident(
                    event.time - event.unnoticed, event.host, event.cause, event.detail
                )
                if event.host in lost:
                    faults[lost.pop(event.host)] = fault
                else:
                    faults.append(fault)
            case events.GenerationStarted() | events.JobStarted():
                lost.clear()
            case events.NodeAiling():
                faults.append(Incident(event.time, event.host, "gpu_errors", event.reason))
            case events.StragglerFound():
                slowness = f"rank {event.rank} took {event.ratio:.1f} times the usual time"
                faults.append(Incident(event.time, event.host, "straggler", slowness))
    return faults


def _jobs(past: list[Event], progress: Progress, now: float) -> list[JobUsage]:
    """Each stretch that the ledger books is charged to the nodes that the run held then."""
    jobs: list[JobUsage] = []
    ledger, booked, working_nodes = TimeLedger(), TimeLedger().spent, 0

    def charge(spent: dict[str, float]) -> None:
        for heading, total in spent.items():
            seconds, booked[heading] = total - booked[heading], total
            if jobs and seconds and heading != "queue":
                job = jobs[-1]
                job.node_seconds[heading] += seconds * working_nodes
                job.node_seconds["idle"] += seconds * (job.nodes - working_nodes)

    for event in past:
        ledger.apply(event)
        charge(ledger.spent)
        if isinstance(event, events.JobStarted):
            jobs.append(JobUsage(working_nodes := event.nodes))
        elif isinstance(event, events.GenerationStarted) and jobs and event.guest != "program":
            job, nodes = jobs[-1], set(event.nodes or range(len(event.hosts)))
            working_nodes = min(len(nodes), job.nodes)
            if not job.workers_per_node:
                job.workers_per_node = sum(map(len, event.pids)) // max(len(nodes), 1)
                job.spares = job.nodes - working_nodes
            job.used |= nodes
    charge(ledger.closed(progress, now).spent)
    return jobs
