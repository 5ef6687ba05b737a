"""A run's status, from its files and, only when they have gone quiet, from Slurm.

Reading a status changes nothing. `reconcile.py` records an ending that a status reveals.
"""

import contextlib
import math
from dataclasses import dataclass, fields, replace

from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.errors import SlurmError
from monarch_slurm.run import liveness, waiting
from monarch_slurm.run.finish import ending_of_job
from monarch_slurm.run.goodput import TimeBreakdown
from monarch_slurm.run.state import FINAL_STATES, Crash, Recovery, RunState, StateName, dims_of
from monarch_slurm.rundir import Progress, RunDir, clock, read_json
from monarch_slurm.rundir.crashes import read_crash_reports
from monarch_slurm.rundir.events import Crashed
from monarch_slurm.slurm.commands import JobInfo

_QUIET_SECONDS = 2
_STEPS_FOR_A_PACE = 10


@dataclass(frozen=True)
class NodeHealth:
    """One node's GPUs. Percentages are means, the temperature is the highest, the rest are sums."""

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
        """The counts of the errors that have occurred, the gravest kind first."""
        counts = {
            "uncorrectable": self.uncorrectable_errors,
            "XGMI": self.xgmi_errors,
            "correctable": self.correctable_errors,
        }
        return {kind: count for kind, count in counts.items() if count}


@dataclass(frozen=True)
class GpuHealth:
    """The latest readings of all nodes' GPUs, as the controller leaves them in health.json."""

    time: float
    nodes: dict[str, NodeHealth]

    def by_concern(self) -> list[str]:
        """Sort the hosts by their GPUs' error counts and then by temperature, worst first."""

        def concern(host: str) -> list[float]:
            node = self.nodes[host]
            figures = [node.uncorrectable_errors, node.xgmi_errors, node.correctable_errors]
            return [-(figure or 0) for figure in (*figures, node.temperature_celsius)]

        return sorted(self.nodes, key=concern)


@dataclass(frozen=True)
class ControllerStatus:
    """Where the controller runs."""

    host: str
    pid: int


@dataclass(frozen=True)
class WorkerStatus:
    """Where one rank runs."""

    rank: int
    host: str
    pid: int
    replica: int


@dataclass(frozen=True)
class Straggler:
    """A rank that took `ratio` times the usual time, mostly in this `part` of the step."""

    rank: int
    host: str
    step: int
    part: str
    ratio: float


@dataclass(frozen=True)
class SavedStep:
    """A committed checkpoint."""

    step: int
    path: str


@dataclass(frozen=True)
class QueueWait:
    """What Slurm says of a pending job. `start_time` is its estimate, in Unix time."""

    reason: str | None
    start_time: int | None


@dataclass(frozen=True)
class AwaitedRun:
    """A run of `run.after` that has not completed yet."""

    dir: str
    state: str


@dataclass(frozen=True, kw_only=True)
class Status:
    """Where a run stands. The fields are those of `status --json`, which the manual describes."""

    name: str
    state: StateName
    step: int
    steps: int
    seconds_left: float | None
    loss: float | None
    validation_loss: float | None
    job_id: str | None
    waiting: QueueWait | None
    waiting_for: list[AwaitedRun]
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


def read_status(rundir: RunDir, *, ask_slurm: liveness.AskSlurm = liveness.ask_slurm) -> Status:
    """Read where the run stands. This writes no file, and at most looks at Slurm's queue."""
    return status_of(rundir, RunState.read_cached(rundir), ask_slurm)


def status_of(rundir: RunDir, run_state: RunState, ask_slurm: liveness.AskSlurm) -> Status:
    """Build the status from a freshly read `run_state`, which is updated if it proves stale."""
    progress = rundir.read_progress()
    silence = liveness.seconds_silent(rundir, run_state)
    state = "silent" if _is_silent(rundir, run_state, silence) else run_state.state
    error, queue_wait = run_state.error, None
    if _needs_slurm(run_state, progress, silence):
        with contextlib.suppress(SlurmError):  # the status then comes from the files alone
            job = ask_slurm(run_state)
            if not run_state.batch:  # the end of an interactive allocation does not end the run
                state = state if job and job.running else "silent"
            elif job is None or job.ended:
                if not run_state.is_current(rundir):  # the job may have written its ending
                    run_state.update(rundir, strict=True)
                    return status_of(rundir, run_state, ask_slurm)
                state, error = ending_of_job(rundir, run_state, job)
            elif job.state == "PENDING":
                state = state if run_state.is_queued else "requeued"
                queue_wait = QueueWait(None if job.reason == "None" else job.reason, job.start_time)
            elif not run_state.is_queued and _has_lost_its_agents(run_state, job):
                state = "silent"

    is_up = state in ("pending", "running", "recovering")
    controller = run_state.controller if is_up else None
    workers = _workers(run_state) if is_up else []
    shown = _progress_after_rewind(progress, run_state)
    end = run_state.last_time if run_state.finished else clock.now()
    elapsed = run_state.elapsed_seconds(end)
    goodput = round(min(progress.training_seconds / elapsed, 1), 4) if elapsed > 0 else 0.0
    return Status(
        name=run_state.launch.name if run_state.launch else rundir.path.name,
        state=state,
        step=shown.step,
        steps=run_state.steps,
        seconds_left=_seconds_left(shown, run_state),
        loss=shown.loss,
        validation_loss=shown.validation_loss,
        job_id=run_state.job_id,
        waiting=queue_wait,
        waiting_for=pending_runs(rundir, run_state),
        goodput=goodput if run_state.steps else None,
        seconds=run_state.ledger.breakdown(progress, end),
        error=error if state in FINAL_STATES else run_state.open_failure,
        silent_seconds=round(silence, 1) if state == "silent" else None,
        requeues=sum(recovery.action == "requeue" for recovery in run_state.recoveries),
        controller=ControllerStatus(controller.host, controller.pid) if controller else None,
        world_size=len(workers),
        workers=workers,
        lost_nodes=list(run_state.lost_nodes.values()),
        health=read_health(rundir),
        stragglers=[
            Straggler(s.rank, s.host, s.step, s.part, s.ratio) for s in run_state.stragglers
        ],
        crashes=run_state.crashes_including(unrecorded_crashes(rundir, run_state)),
        recoveries=run_state.recoveries,
        checkpoints=[SavedStep(found.step, str(found.path)) for found in list_checkpoints(rundir)],
    )


def pending_runs(rundir: RunDir, run_state: RunState) -> list[AwaitedRun]:
    """The runs that this one's held job still waits for."""
    pending = []
    for other in waiting.awaited_runs(rundir, run_state):
        is_abandoned = liveness.is_abandoned(other, RunState.read_cached(other))
        state = "silent" if is_abandoned else waiting.state_of(other)
        if state != "completed":
            pending.append(AwaitedRun(str(other), state))
    return pending


def unrecorded_crashes(rundir: RunDir, run_state: RunState) -> list[Crashed]:
    """The latest job's crash reports that have not been copied into the journal."""
    recorded = {crash.report for crash in run_state.job_crashes}
    crashes = read_crash_reports(rundir, run_state.last_job_epoch, recorded)
    shown = {crash.signature for crash in run_state.job_crashes[run_state.answered_crashes :]}
    for index, crash in enumerate(crashes):
        if crash.signature in shown:
            crashes[index] = replace(crash, traceback="")
        shown.add(crash.signature)
    return crashes


def read_health(rundir: RunDir) -> GpuHealth | None:
    """The GPUs' latest readings, or None if the file is absent, empty or damaged."""
    names = [item.name for item in fields(NodeHealth)]
    try:
        content = read_json(rundir.health)
        nodes = {
            host: NodeHealth(*(_finite_number(values.get(name)) for name in names))
            for host, values in content["nodes"].items()
        }
        return GpuHealth(float(content["time"]), nodes) if nodes else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _finite_number(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


def _is_silent(rundir: RunDir, run_state: RunState, silence: float) -> bool:
    if run_state.finished or run_state.is_queued:
        return False
    return silence > liveness.SILENT_AFTER_SECONDS or liveness.is_abandoned(rundir, run_state)


def _needs_slurm(run_state: RunState, progress: Progress, silence: float) -> bool:
    """True if the files alone do not show that the run's job is alive."""
    if run_state.finished or not run_state.job_id:
        return False
    # A timestamp from a clock that runs ahead can make stale progress look recent.
    is_from_future = progress.time > clock.now() + _QUIET_SECONDS
    return run_state.is_queued or silence > _QUIET_SECONDS or is_from_future


def _has_lost_its_agents(run_state: RunState, job: JobInfo) -> bool:
    """True if Slurm is taking the job down, or has already started it again."""
    assert run_state.job_id
    was_restarted = run_state.was_restarted_by_slurm(run_state.job_id, job.restarts)
    return job.state == "COMPLETING" or was_restarted


def _workers(run_state: RunState) -> list[WorkerStatus]:
    generation = run_state.generation
    if generation is None:
        return []
    dims, numbers = dims_of(generation), generation.replicas
    workers: list[WorkerStatus] = []
    for host, pids in zip(generation.hosts, generation.pids, strict=True):
        for rank, pid in enumerate(pids, start=len(workers)):
            index = dims.replica_of(rank)
            workers.append(WorkerStatus(rank, host, pid, numbers[index] if numbers else index))
    return workers


def _progress_after_rewind(progress: Progress, run_state: RunState) -> Progress:
    """Cap the progress at a rewind's step, as progress.json may still show an abandoned one."""
    step = run_state.rewound_to
    if step is None or progress.step <= step:
        return progress
    return Progress(step=step, training_seconds=progress.training_seconds * step / progress.step)


def _seconds_left(progress: Progress, run_state: RunState) -> float | None:
    """The training time that remains, at the pace of this generation once that is known."""
    steps, seconds = progress.step, progress.training_seconds
    start = run_state.generation
    if start and not start.guest and steps >= start.step + _STEPS_FOR_A_PACE:
        steps, seconds = steps - start.step, seconds - start.training_seconds
    if not (run_state.steps and steps and seconds > 0):
        return None
    return round(max(run_state.steps - progress.step, 0) * seconds / steps, 1)
