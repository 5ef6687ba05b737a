"""A run's status, from its files and, only when they have gone quiet, from Slurm."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.errors import SlurmError
from monarch_slurm.report import liveness
from monarch_slurm.report.accounts import Account, account_for
from monarch_slurm.report.history import FINAL_STATES, History, Recovery, State
from monarch_slurm.rundir import Progress, RunDir
from monarch_slurm.slurm.commands import JobInfo

_QUIET_SECONDS = 2


@dataclass(frozen=True)
class Controller:
    host: str
    pid: int


@dataclass(frozen=True)
class Worker:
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


@dataclass(frozen=True, kw_only=True)
class Status:
    """The fields are those of `status --json`; docs/runs.md describes them."""

    name: str
    state: State
    step: int
    steps: int
    seconds_left: float | None
    loss: float | None
    validation_loss: float | None
    job_id: str | None
    goodput: float
    seconds: Account
    error: str | None
    silent_seconds: float | None
    requeues: int
    controller: Controller | None
    world_size: int
    workers: list[Worker]
    lost_nodes: list[str]
    stragglers: list[Straggler]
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
    ask_slurm: Callable[[History], JobInfo | None] = liveness.ask_slurm,
) -> Status:
    history = History.read(rundir)
    progress = rundir.read_progress()
    state, error = history.state, history.error
    silence = liveness.silence(rundir, history)
    if not history.finished:
        if history.batch:
            is_silent = history.job_epoch is not None and silence > liveness.SILENT_AFTER_SECONDS
        else:
            is_silent = silence > liveness.SILENT_AFTER_SECONDS or not liveness.owner_is_alive(
                rundir, history
            )
        state = "silent" if is_silent else state
        if (
            history.batch
            and may_ask_slurm
            and (history.job_epoch is None or silence > _QUIET_SECONDS)
        ):
            with contextlib.suppress(SlurmError):
                info = ask_slurm(history)
                if info is None or info.ended:
                    ending = liveness.record_job_end(rundir, history, info)
                    if ending is None:
                        return read_status(rundir, ask_slurm=ask_slurm)
                    state, error = ending.state, ending.error
                elif info.state == "PENDING" and history.job_epoch is not None:
                    state = "requeued"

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
    end = history.last_time if history.finished else time.time()
    elapsed = history.earlier_seconds + (end - history.launch.time if history.launch else 0)
    return Status(
        name=history.launch.name if history.launch else rundir.path.name,
        state=state,
        step=progress.step,
        steps=history.steps,
        seconds_left=_seconds_left(progress, history.steps),
        loss=progress.loss,
        validation_loss=progress.validation_loss,
        job_id=history.job_id,
        goodput=round(min(progress.training_seconds / elapsed, 1), 4) if elapsed > 0 else 0.0,
        seconds=account_for((event for _, event in history.record.entries), progress, end),
        error=error,
        silent_seconds=round(silence, 1) if state == "silent" else None,
        requeues=sum(recovery.action == "requeue" for recovery in history.recoveries),
        controller=Controller(controller.host, controller.pid) if controller else None,
        world_size=len(places),
        workers=[
            Worker(rank, host, pid, history.replica_of(rank))
            for rank, (host, pid) in enumerate(places)
        ],
        lost_nodes=list(history.lost_nodes.values()),
        stragglers=[Straggler(s.rank, s.host, s.step, s.part, s.ratio) for s in history.stragglers],
        recoveries=history.recoveries,
        checkpoints=[SavedStep(found.step, str(found.path)) for found in list_checkpoints(rundir)],
    )


def _seconds_left(progress: Progress, steps: int) -> float | None:
    """Of training alone, at the mean pace so far."""
    if not (steps and progress.step and progress.training_seconds):
        return None
    return round(max(steps - progress.step, 0) * progress.training_seconds / progress.step, 1)
