"""The latest readings of the nodes' GPUs, as the controller leaves them in health.json.

A run's status, from its files and, only when they have gone quiet, from Slurm.
"""

import contextlib
import math
from dataclasses import dataclass, fields, replace

from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.errors import SlurmError
from monarch_slurm.run import liveness
from monarch_slurm.run.goodput import TimeBreakdown
from monarch_slurm.run.state import FINAL_STATES, Crash, Digest, Recovery, RunState, StateName
from monarch_slurm.run.waiting import awaited_runs
from monarch_slurm.rundir import Progress, RunDir, clock, read_json
from monarch_slurm.rundir.crashes import read_crash_reports
from monarch_slurm.rundir.events import Crashed, Finished
from monarch_slurm.slurm.commands import JobInfo


@dataclass(frozen=True)
class NodeHealth:
    """Percentages are means over the node's GPUs, the temperature the highest, the rest sums."""

    utilization: float | None = None
    memory_used_bytes: float | None = None
    memory_total_bytes: float | None = None
    memory_activity: float | None = None
    temperature_celsius: float | None = None
    power_watts: float | None = None
    correctable_errors: float | None = None
    uncorrectable_errors: float | None = None
    xgmi_errors: float | None = None

    @property
    def errors(self) -> dict[str, float]:
        """Those that have occurred, the gravest first."""
        counts = {
            "uncorrectable": self.uncorrectable_errors,
            "XGMI": self.xgmi_errors,
            "correctable": self.correctable_errors,
        }
        return {kind: count for kind, count in counts.items() if count}


@dataclass(frozen=True)
class GpuHealth:
    time: float
    nodes: dict[str, NodeHealth]

    def by_concern(self) -> list[str]:
        """The hosts: first those with errors, then the hottest."""

        def concern(host: str) -> list[float]:
            node = self.nodes[host]
            figures = [node.uncorrectable_errors, node.xgmi_errors, node.correctable_errors]
            return [-(figure or 0) for figure in (*figures, node.temperature_celsius)]

        return sorted(self.nodes, key=concern)


def read_health(rundir: RunDir) -> GpuHealth | None:
    names = [item.name for item in fields(NodeHealth)]
    try:
        content = read_json(rundir.health)
        nodes = {
            host: NodeHealth(*(_number(values.get(name)) for name in names))
            for host, values in content["nodes"].items()
        }
        return GpuHealth(float(content["time"]), nodes) if nodes else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


_QUIET_SECONDS = 2
_STEPS_FOR_A_PACE = 10


@dataclass(frozen=True)
class ControllerStatus:
    host: str
    pid: int


@dataclass(frozen=True)
class WorkerStatus:
    rank: int
    host: str
    pid: int
    replica: int


@dataclass(frozen=True)
class Straggler:
    rank: int
    host: str
    step: int
    part: str
    ratio: float


@dataclass(frozen=True)
class SavedStep:
    step: int
    path: str


@dataclass(frozen=True)
class QueueWait:
    """What Slurm says of a pending job. `start_time` is its estimate, in Unix time."""

    reason: str | None
    start_time: int | None


@dataclass(frozen=True, kw_only=True)
class Status:
    """The fields are those of `status --json`; docs/runs.md describes them."""

    name: str
    state: StateName
    step: int
    steps: int
    seconds_left: float | None
    loss: float | None
    validation_loss: float | None
    job_id: str | None
    waiting: QueueWait | None
    waiting_for: list[liveness.AwaitedRun]
    goodput: float | None
    seconds: TimeBreakdown
    error: str | None
    silent_seconds: float | None
    requeues: int
    controller: ControllerStatus | None
    world_size: int
    workers: list[WorkerStatus]
    lost_nodes: list[str]
    health: GpuHealth | None
    stragglers: list[Straggler]
    crashes: list[Crash]
    recoveries: list[Recovery]
    checkpoints: list[SavedStep]

    @property
    def finished(self) -> bool:
        return self.state in FINAL_STATES

    def __getitem__(self, name: str) -> object:
        return self.__dict__[name]


def read_status(
    rundir: RunDir,
    *,
    may_ask_slurm: bool = True,
    ask_slurm: liveness.AskSlurm = liveness.ask_slurm,
) -> Status:
    """It also records an ending that nobody lived to write, and sets off what follows from it.

    The history that `ask_slurm` gets has no entries in its record.
    """
    digest, waiting_for = Digest.read(rundir), []
    if may_ask_slurm and awaited_runs(rundir, digest.history):
        waiting_for = liveness.review_wait(rundir, ask_slurm)
        digest.advance(rundir)  # that may have ended the run
    history, progress = digest.history, rundir.read_progress()
    state, error, waiting = history.state, history.error, None
    silence = liveness.seconds_silent(rundir, history)
    if not history.finished and _is_silent(rundir, history, silence):
        state = "silent"
    # A sign of life from the future, by a clock that is ahead, shows nothing.
    is_quiet = silence > _QUIET_SECONDS or progress.time > clock.now() + _QUIET_SECONDS
    is_queued = history.batch and history.job_epoch is None
    is_in_doubt = is_queued or (history.job_id and is_quiet)
    if may_ask_slurm and is_in_doubt and not history.finished:
        with contextlib.suppress(SlurmError):
            info = ask_slurm(history)
            if not history.batch:  # its allocation is not ours, so its end is no final state
                state = state if info and info.running else "silent"
            elif info is None or info.ended:
                if not (ending := _record_job_end(rundir, history, info)):
                    return read_status(rundir, ask_slurm=ask_slurm)
                state, error = ending.state, ending.error
            elif info.state == "PENDING":
                state = "requeued" if history.job_epoch is not None else state
                waiting = QueueWait(None if info.reason == "None" else info.reason, info.start_time)
            elif history.job_epoch is not None and _has_lost_its_agents(history, info):
                state = "silent"
    if history.rewound_to is not None and progress.step > history.rewound_to:
        kept = progress.training_seconds * history.rewound_to / progress.step
        shown = Progress(step=history.rewound_to, training_seconds=kept)
    else:
        shown = progress

    for crash in unrecorded_crashes(rundir, history):
        history.note_crash(crash)
    is_up = state in ("pending", "running", "recovering")
    generation = history.generation if is_up else None
    places = [
        (host, pid)
        for host, pids in (
            zip(generation.hosts, generation.pids, strict=True) if generation else ()
        )
        for pid in pids
    ]
    controller = history.controller if is_up else None
    end = history.last_time if history.finished else clock.now()
    elapsed = history.earlier_seconds + (end - history.launch.time if history.launch else 0)
    goodput = round(min(progress.training_seconds / elapsed, 1), 4) if elapsed > 0 else 0.0
    return Status(
        name=history.launch.name if history.launch else rundir.path.name,
        state=state,
        step=shown.step,
        steps=history.steps,
        seconds_left=_seconds_left(shown, history),
        loss=shown.loss,
        validation_loss=shown.validation_loss,
        job_id=history.job_id,
        waiting=waiting,
        waiting_for=waiting_for,
        goodput=goodput if history.steps else None,
        seconds=digest.ledger.account(progress, end),
        error=error if state in FINAL_STATES else history.open_failure,
        silent_seconds=round(silence, 1) if state == "silent" else None,
        requeues=sum(recovery.action == "requeue" for recovery in history.recoveries),
        controller=ControllerStatus(controller.host, controller.pid) if controller else None,
        world_size=len(places),
        workers=[
            WorkerStatus(rank, host, pid, history.replica_of(rank))
            for rank, (host, pid) in enumerate(places)
        ],
        lost_nodes=list(history.lost_nodes.values()),
        health=read_health(rundir),
        stragglers=[Straggler(s.rank, s.host, s.step, s.part, s.ratio) for s in history.stragglers],
        crashes=history.crashes,
        recoveries=history.recoveries,
        checkpoints=[SavedStep(found.step, str(found.path)) for found in list_checkpoints(rundir)],
    )


def unrecorded_crashes(rundir: RunDir, history: RunState) -> list[Crashed]:
    """The reports of the latest job that nobody has yet copied into the journal, or lived to."""
    recorded = {crash.report for crash in history.job_crashes}
    crashes = read_crash_reports(rundir, history.last_job_epoch, recorded)
    shown = {crash.signature for crash in history.job_crashes[history.answered_crashes :]}
    for index, crash in enumerate(crashes):
        if crash.signature in shown:
            crashes[index] = replace(crash, traceback="")
        shown.add(crash.signature)
    return crashes


def _is_silent(rundir: RunDir, history: RunState, silence: float) -> bool:
    is_long = silence > liveness.SILENT_AFTER_SECONDS
    if history.batch:
        return is_long and history.job_epoch is not None
    return is_long or not liveness.owner_is_alive(rundir, history)


def _has_lost_its_agents(history: RunState, info: JobInfo) -> bool:
    """Slurm is taking the job down, or has already started it again."""
    started_at = history.restart_counts.get(history.job_id or "", info.restarts)
    return info.state == "COMPLETING" or info.restarts > started_at


def _record_job_end(rundir: RunDir, seen: RunState, info: JobInfo | None) -> Finished | None:
    whole = RunState.read(rundir)
    if (whole.record.epoch, whole.record.length) != (seen.record.epoch, seen.record.length):
        return None
    return liveness.record_job_end(rundir, whole, info)


def _seconds_left(progress: Progress, history: RunState) -> float | None:
    """Of training alone, at the pace of this generation once that is known."""
    steps, seconds = progress.step, progress.training_seconds
    start = history.generation
    if start and not start.guest and steps >= start.step + _STEPS_FOR_A_PACE:
        steps, seconds = steps - start.step, seconds - start.training_seconds
    if not (history.steps and steps and seconds > 0):
        return None
    return round(max(history.steps - progress.step, 0) * seconds / steps, 1)
