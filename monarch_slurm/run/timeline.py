"""A run's past as its report shows it: when each generation worked, the faults, and the jobs."""

import copy
from collections import defaultdict
from dataclasses import dataclass, field

from monarch_slurm.rundir import events
from monarch_slurm.rundir.events import Event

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


@dataclass(frozen=True)
class GenerationSpan:
    """A generation, and the time at which it stopped training."""

    generation: events.GenerationStarted
    end: float


@dataclass(frozen=True)
class NodeFault:
    """Something that went wrong, and the host where it did, if that is known."""

    time: float
    host: str | None
    cause: str
    """The cause of a failure, or `gpu_errors` or `straggler`."""
    detail: str


@dataclass
class JobUsage:
    """The nodes of one job, and what they spent their time on."""

    nodes: int
    working_nodes: int
    workers_per_node: int = 0
    """0 until the job's first generation."""
    spares: int = 0
    used: set[int] = field(default_factory=set)
    node_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Node-seconds under each heading of `TimeLedger`, and under `idle` for unused nodes."""


class Timeline:
    """The part of `RunState` that grows with the run, and that only the report needs."""

    def __init__(self) -> None:
        self.began: float | None = None
        self.faults: list[NodeFault] = []
        self.returns_to_disk = 0
        """How many recoveries restored a checkpoint from disk rather than a snapshot in memory."""
        self._has_failed = False
        self._spans: list[GenerationSpan] = []
        self._working: events.GenerationStarted | None = None
        self._lost: dict[str | None, int] = {}
        """Maps a lost host to its index in `faults`, until the resulting failure is recorded."""
        self._jobs: list[JobUsage] = []
        self._charged: dict[str, float] = {}

    def spans(self, now: float) -> list[GenerationSpan]:
        """All generations. One that is still at work ends at `now`."""
        return self._spans + ([GenerationSpan(self._working, now)] if self._working else [])

    def jobs_with(self, spent: dict[str, float]) -> list[JobUsage]:
        """Return all jobs, with the latest one's usage updated to the ledger totals in `spent`."""
        jobs = copy.deepcopy(self._jobs)
        if jobs:
            self._charge(jobs[-1], spent)
        return jobs

    def apply(self, event: Event, spent: dict[str, float]) -> None:
        """Fold in an event. `spent` has the totals of the time ledger after that event."""
        self.began = event.time if self.began is None else self.began
        if self._jobs:
            self._charge(self._jobs[-1], spent)
        self._charged = dict(spent)
        if self._working and isinstance(event, _ENDS_OF_WORK):
            end = event.time - (event.unnoticed if isinstance(event, events.Failed) else 0)
            self._spans.append(GenerationSpan(self._working, max(end, self._working.time)))
            self._working = None
        match event:
            case events.Launched():
                self._has_failed = False
            case events.LoopStarted():
                self._resume_from(event.source)
            case events.JobStarted():
                self._lost.clear()
                self._jobs.append(JobUsage(event.nodes, event.nodes))
            case events.GenerationStarted():
                self._lost.clear()
                self._working = event
                if event.guest is None:
                    self._resume_from(event.source)
                if self._jobs and event.guest != "program":
                    _count_nodes(self._jobs[-1], event)
            case events.NodeLost():
                self._lost[event.host] = len(self.faults)
                self.faults.append(NodeFault(event.time, event.host, "node_lost", event.reason))
            case events.Failed():
                self._has_failed = True
                began = event.time - event.unnoticed
                fault = NodeFault(began, event.host, event.cause, event.detail)
                if event.host in self._lost:  # a node's loss and its failure count as one fault
                    self.faults[self._lost.pop(event.host)] = fault
                else:
                    self.faults.append(fault)
            case events.NodeAiling():
                self.faults.append(NodeFault(event.time, event.host, "gpu_errors", event.reason))
            case events.StragglerFound():
                slowness = f"rank {event.rank} took {event.ratio:.1f} times the usual time"
                self.faults.append(NodeFault(event.time, event.host, "straggler", slowness))

    def _resume_from(self, source: str) -> None:
        if self._has_failed and source == "disk":
            self.returns_to_disk += 1
        self._has_failed = False

    def _charge(self, job: JobUsage, spent: dict[str, float]) -> None:
        for heading, total in spent.items():
            seconds = total - self._charged[heading]
            if seconds and heading != "queue":
                job.node_seconds[heading] += seconds * job.working_nodes
                job.node_seconds["idle"] += seconds * (job.nodes - job.working_nodes)


def _count_nodes(job: JobUsage, generation: events.GenerationStarted) -> None:
    nodes = set(generation.nodes or range(len(generation.hosts)))  # old journals name no nodes
    job.working_nodes = min(len(nodes), job.nodes)
    if not job.workers_per_node:
        job.workers_per_node = sum(map(len, generation.pids)) // max(len(nodes), 1)
        job.spares = job.nodes - job.working_nodes
    job.used |= nodes
