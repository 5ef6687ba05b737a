"""What the journal says about a run, folded into one record.

The journal folded up to some point, so that only the events after it need be read.

A long run's digest is kept in its directory, by whoever reads the run and may write there. It is
only a cache: one that is absent, damaged or out of step with the journal is made anew.
"""

import contextlib
import json
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

from monarch_slurm.run.goodput import TimeLedger
from monarch_slurm.rundir import FORMAT, RunDir, events, journal, replace_file, replica_label
from monarch_slurm.rundir.events import EVENT_TYPES, Event, FinalState

StateName: TypeAlias = (
    Literal["pending", "running", "recovering", "requeued", "silent"] | FinalState
)
FINAL_STATES = get_args(FinalState)


@dataclass(frozen=True)
class Recovery:
    """`seconds` and `steps_lost` are None until training is seen to resume.

    For a program, or a script without a `Loop`, that is never.
    """

    cause: str
    action: str
    rank: int | None
    host: str | None
    seconds: float | None = None
    steps_lost: int | None = None
    may_have_lost_more: bool = False
    """True for a `Loop` whose process was lost, since it reports its steps only now and then."""


@dataclass(frozen=True)
class Crash:
    """One exception in our own processes, with all the hosts on which it came at that time."""

    process: str
    hosts: list[str]
    time: float
    signature: str
    traceback: str


@dataclass
class RunState:
    record: journal.Record
    state: StateName = "pending"
    error: str | None = None
    last_time: float = 0.0
    launch: events.Launched | None = None
    launch_epoch: int = 0
    steps: int = 0
    """0 if it is not known."""
    owner: events.ProcessEvent | None = None
    job_id: str | None = None
    cluster: str | None = None
    batch: bool = False
    restart_counts: dict[str, int] = field(default_factory=dict)
    """For each job that has run, its restart count when it last started."""
    awaits_first_start: bool = False
    """Whether `job_id` was queued and has yet to start."""
    job_epoch: int | None = None
    """The epoch that started the agents, for as long as they should be alive."""
    last_job_epoch: int | None = None
    """The same, but kept after the job has ended, until the next launch."""
    controller: events.ControllerStarted | None = None
    generation: events.GenerationStarted | None = None
    generations: int = 0
    recoveries: list[Recovery] = field(default_factory=list)
    save_seconds: list[float] = field(default_factory=list)
    last_failure: events.Failed | None = None
    open_failure: str | None = None
    """The text of the latest failure, until the run is seen to have got over it."""
    earlier_seconds: float = 0.0
    """How long the launches before the latest lasted."""
    skipped_steps: list[int] = field(default_factory=list)
    last_saved_at: float = 0.0
    """Or when the job began, if that is later."""
    node_names: dict[int, str] = field(default_factory=dict)
    bad_hosts: list[str] = field(default_factory=list)
    """Those that were lost or left since the launch, the latest last."""
    last_hang: events.Failed | None = None
    """The latest since the launch that may only have been a slow step or save."""
    batch_jobs: set[str] = field(default_factory=set)
    has_restarted_in_job: bool = False
    has_lost_first_node: bool = False
    """At any time in this job. The batch script runs there."""
    lost_nodes: dict[int, str] = field(default_factory=dict)
    stragglers: list[events.StragglerFound] = field(default_factory=list)
    """Since the launch."""
    crashes: list[Crash] = field(default_factory=list)
    """Since the launch."""
    job_crashes: list[events.Crashed] = field(default_factory=list)
    """Of the latest job, one for each process."""
    answered_crashes: int = 0
    """How many of `job_crashes` came before the job's latest restart."""
    last_generation: events.GenerationStarted | None = None
    """Even if it has ended."""
    rewound_to: int | None = None
    """The step that a person went back to, until training goes on from there."""
    _straggler: events.StragglerFound | None = None
    _ailing: events.NodeAiling | None = None
    _excluded: str | None = None
    _sees_steps: bool = False
    _cause: str = ""
    _interruption: str = ""
    _trouble: events.Failed | events.Drained | None = None
    _unresolved: list[tuple[int, events.Failed | events.Drained]] = field(default_factory=list)

    @classmethod
    def read(cls, rundir: RunDir) -> "RunState":
        history = cls(journal.read(rundir))
        for epoch, event in history.record.entries:
            history.apply(epoch, event)
        return history

    @property
    def finished(self) -> bool:
        return self.state in FINAL_STATES

    def replica_of(self, rank: int) -> int:
        generation = self.last_generation
        index = rank // (generation.shard * generation.tensor) if generation else 0
        return generation.replicas[index] if generation and generation.replicas else index

    def rank_logs(self, rundir: RunDir) -> list[Path]:
        """By the ranks of the last generation, if its replicas lived apart."""
        generation = self.last_generation
        places = range(generation.shard * generation.tensor) if generation else ()
        labels = map(replica_label, generation.replicas if generation else ())
        return [rundir.rank_log(place, label) for label in labels for place in places]

    def apply(self, epoch: int, event: Event) -> None:
        if isinstance(event, events.Rewound):
            self._rewind(event.step)
        if self.finished and not isinstance(event, events.Launched):
            return
        match event:
            case events.Launched():
                self.earlier_seconds += self.last_time - self.launch.time if self.launch else 0
                self.launch, self.owner, self.launch_epoch = event, event, epoch
                self.error, self.job_id, self.batch, self.last_failure = None, None, False, None
                self.steps, self.bad_hosts, self.stragglers = event.steps, [], []
                self.crashes, self.last_job_epoch, self.last_hang = [], None, None
                self._unresolved.clear()
                self.open_failure = None
                self._leave_job("pending")
            case events.JobQueued():
                self.job_id, self.cluster, self.batch = event.job_id, event.cluster, True
                self.awaits_first_start = True
            case events.JobStarted():
                self.owner, self.job_epoch, self.awaits_first_start = event, epoch, False
                self.job_id, self.cluster, self.batch = event.job_id, event.cluster, event.batch
                self.state = "recovering" if self._unresolved else "pending"
                self.generations += 1
                self.last_saved_at, self.node_names = event.time, {}
                self.last_job_epoch, self.job_crashes, self.answered_crashes = epoch, [], 0
                self.has_restarted_in_job = self.has_lost_first_node = False
                if event.job_id and event.batch:
                    self.batch_jobs.add(event.job_id)
                if event.job_id:
                    self.restart_counts[event.job_id] = event.restart_count
            case events.ControllerStarted():
                self.controller = event
            case events.GenerationStarted():
                self.generation, self.state = event, "running"
                self._sees_steps = event.guest is None
                self.last_generation, self._straggler, self.rewound_to = event, None, None
                self.node_names |= zip(event.nodes, event.hosts, strict=False)
            case events.NodeReturned():
                self.lost_nodes.pop(event.node, None)
            case events.NodeLost():
                self.lost_nodes[event.node] = event.host
                self.has_lost_first_node |= event.node == 0 and not event.for_good
                self.bad_hosts.append(event.host)
            case events.NodeAiling():
                self._ailing = event
                self.bad_hosts.append(event.host)
            case events.NodeExcluded():
                self._cause, self._excluded = self._cause or "node_error", event.host
                self.bad_hosts.append(event.host)
            case events.StragglerFound():
                self.stragglers.append(event)
                self._straggler = event
            case events.Crashed():
                self.note_crash(event)
            case events.BatchSkipped():
                self.skipped_steps.append(event.step)
            case events.LoopStarted() if self.generation:
                self.generation, self.steps = replace(self.generation, step=event.step), event.steps
                self._sees_steps = True
            case events.TrainingResumed():
                self._resolve_recoveries(event.time)
            case events.CheckpointCommitted():
                self.save_seconds.append(event.seconds)
                self.last_saved_at = event.time
            case events.Interrupted():
                self._interruption = event.cause
            case events.Completed() if self.generation:
                self._resolve_recoveries(event.time)  # with no step left to take
            case events.Failed() | events.Drained():
                if isinstance(event, events.Drained) and self.generation:
                    self._resolve_recoveries(event.time)
                    self.open_failure = None
                self._note_trouble(event)
            case events.Restarted(rung="regroup"):
                self.generations += 1
            case events.Restarted():
                self.generations += 1
                self.state, self.generation, self.has_restarted_in_job = "recovering", None, True
                self._cause = self._cause or self._cause_of_drain(event.rung)
                self.answered_crashes = len(self.job_crashes)
                left = self._trouble if event.rung in ("spare", "shrink") else None
                if isinstance(left, events.Failed) and left.host and left.node is not None:
                    self.bad_hosts.append(left.host)
                self._begin_recovery(event.rung)
            case events.Requeued():
                self._cause = self._cause or ("gpu_errors" if self._ailing else "")
                self._begin_recovery("requeue")
                self._leave_job("requeued")
            case events.Finished():
                self.error = event.error
                self._leave_job(event.state)
        if not isinstance(event, events.Crashed):  # it is recorded some time after it happened
            self.last_time = event.time

    def note_crash(self, event: events.Crashed) -> None:
        self.job_crashes.append(event)
        same = [crash for crash in self.crashes if crash.signature == event.signature]
        if event.traceback or not same:
            hosts = [event.host]
            self.crashes.append(
                Crash(event.process, hosts, event.time, event.signature, event.traceback)
            )
        elif event.host not in same[-1].hosts:
            same[-1].hosts.append(event.host)

    def _rewind(self, step: int) -> None:
        self.rewound_to = step
        self.state = "stopped" if self.state == "completed" else self.state
        self.skipped_steps = [skipped for skipped in self.skipped_steps if skipped <= step]

    def _cause_of_drain(self, rung: events.Rung) -> str:
        if rung == "grow" or not (self._ailing or rung == "spare"):
            return "node_returned"
        slow, ailing = self._straggler, self._ailing
        return "gpu_errors" if ailing and not (slow and slow.time > ailing.time) else "straggler"

    def _leave_job(self, state: StateName) -> None:
        self.state = state
        self.job_epoch = self.controller = self.generation = self._trouble = self._ailing = None
        self._cause, self._interruption, self._excluded = "", "", None
        self.awaits_first_start, self.lost_nodes = False, {}

    def _note_trouble(self, event: events.Failed | events.Drained) -> None:
        """The first sign of trouble names the recovery; the rest are its echoes."""
        self._trouble = self._trouble or event
        if isinstance(event, events.Failed):
            self.state, self.generation, self.last_failure = "recovering", None, event
            self._cause, self.open_failure = self._cause or event.cause, event.detail
            self.last_hang = event if event.waited else self.last_hang
            if event.host and event.cause in ("gpu_fault", "failed_check", "failed_read"):
                self.bad_hosts.append(event.host)

    def _begin_recovery(self, action: str) -> None:
        trouble = self._trouble
        slow = self._straggler if self._cause == "straggler" else None
        culprit = trouble if isinstance(trouble, events.Failed) else slow
        rank, host = (culprit.rank, culprit.host) if culprit else (None, self._excluded)
        if self._cause == "gpu_errors" and self._ailing:
            host, self._ailing = self._ailing.host, None
        if trouble:
            self._unresolved.append((len(self.recoveries), trouble))
        cause = (action == "requeue" and self._interruption) or self._cause
        is_script = bool(self.last_generation and self.last_generation.guest)
        is_unreported = isinstance(trouble, events.Failed) and trouble.cause != "exception"
        self.recoveries.append(
            Recovery(cause, action, rank, host, may_have_lost_more=is_script and is_unreported)
        )
        self._cause, self._trouble = "", None

    def _resolve_recoveries(self, time: float) -> None:
        if not self._sees_steps:
            return
        self.open_failure = None
        resumed_from = self.generation.step if self.generation else 0
        for index, trouble in self._unresolved:
            unnoticed = trouble.unnoticed if isinstance(trouble, events.Failed) else 0
            self.recoveries[index] = replace(
                self.recoveries[index],
                seconds=round(time - trouble.time + unnoticed, 3),
                steps_lost=max(trouble.step - resumed_from, 0),
            )
        self._unresolved.clear()


CACHE_FILE = "digest.json"
_KEEP_AFTER_BYTES = 8 * 1024
CACHE_VERSION = 1
"""Raise this whenever the fields or the rules of the fold change, to retire old caches."""


@dataclass
class Digest:
    history: RunState = field(default_factory=lambda: RunState(journal.NOTHING))
    """Its record has the epoch and the length that were reached, but no entries."""
    ledger: TimeLedger = field(default_factory=TimeLedger)
    unkept_bytes: int = 0

    @classmethod
    def read(cls, rundir: RunDir) -> "Digest":
        try:
            kept = json.loads((rundir.path / CACHE_FILE).read_bytes(), object_hook=_decode)
            is_usable = kept["code"] == CACHE_VERSION and isinstance(kept["digest"], cls)
        except (OSError, ValueError, KeyError, TypeError):
            is_usable = False
        digest: Digest = kept["digest"] if is_usable else cls()
        digest.advance(rundir)
        return digest

    def advance(self, rundir: RunDir) -> list[tuple[int, Event]]:
        """Fold in what the journal has gained, and return it."""
        reached = self.history.record
        if is_anew := (record := journal.read_since(rundir, reached)) is None:
            vars(self).update(vars(Digest()))
        record = record or journal.read(rundir)
        for epoch, event in record.entries:
            self.history.apply(epoch, event)
            self.ledger.apply(event)
        self.history.record = replace(record, entries=[])
        self.unkept_bytes += record.bytes_read
        if self.unkept_bytes > _KEEP_AFTER_BYTES:
            self.unkept_bytes = 0
            kept = {"format": FORMAT, "code": CACHE_VERSION, "digest": _encode(self)}
            with contextlib.suppress(OSError):  # a reader need not be able to write
                replace_file(rundir.path / CACHE_FILE, json.dumps(kept).encode(), durable=False)
        return [entry for entry in record.entries if not is_anew or entry[0] > reached.epoch]


_CLASSES: dict[str, Any] = {
    **EVENT_TYPES,
    **{
        kind.__name__: kind
        for kind in (Crash, Digest, RunState, TimeLedger, Recovery, journal.Record)
    },
    "bytes": lambda items: bytes(items),
    "dict": lambda items: dict(items),
    "set": lambda items: set(items),
    "tuple": lambda items: tuple(items),
}


def _encode(value: Any) -> Any:
    """As JSON, which unlike a pickle is safe to read from someone else's run."""
    if is_dataclass(value):
        return {"is": type(value).__name__} | {k: _encode(v) for k, v in vars(value).items()}
    if isinstance(value, bytes | dict | set | tuple):
        items = [[*item] for item in value.items()] if isinstance(value, dict) else [*value]
        return {"is": type(value).__name__, "items": _encode(items)}
    return [*map(_encode, value)] if isinstance(value, list) else value


def _decode(values: dict[str, Any]) -> Any:
    return _CLASSES[values.pop("is")](**values) if "is" in values else values
