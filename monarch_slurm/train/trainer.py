"""The actor that trains in each worker. It does what it is told, in the order it is told."""

import os
import pickle
import time
from collections import deque
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from monarch_slurm.actor import Actor, Port, current_rank, endpoint
from monarch_slurm.checkpoint import shards, snapshots
from monarch_slurm.checkpoint.manifest import FileRecord, Position, find_damage
from monarch_slurm.checkpoint.saver import Saver, answer_for
from monarch_slurm.checkpoint.staging import Stage
from monarch_slurm.checkpoint.vault import Holding
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.layout import Layout
from monarch_slurm.rundir import RunDir
from monarch_slurm.stored import StoredRecipe
from monarch_slurm.train.audit import Audit
from monarch_slurm.train.compiled import keep_compiled, limit_recompiling, load_compiled
from monarch_slurm.train.devices import free_gpu_bytes
from monarch_slurm.train.language import LanguageModel
from monarch_slurm.train.learner import build_learner
from monarch_slurm.train.mesh import join_groups
from monarch_slurm.train.reports import Introduction, StepsDone, Validated, in_step
from monarch_slurm.train.stepper import Stepper
from monarch_slurm.train.task_loading import load_task

# The controller finds hangs. Collectives only need a limit that does not get there first.
_COLLECTIVE_TIMEOUT = timedelta(days=1)
_RECENT_REPORTS = 12


@dataclass(frozen=True, kw_only=True)
class Assignment:
    layout: Layout
    device_type: str
    workers_per_machine: int
    store_address: str
    store_port: int
    skipped_steps: frozenset[int]
    free_gpu_bytes: int | None
    is_audited: bool


class Trainer(Actor):
    def __init__(
        self,
        stored: StoredRecipe,
        assignment: Assignment,
        reports: Port[StepsDone | Validated | None],
    ) -> None:
        self._recipe = stored.recipe
        self._rank = current_rank().rank
        self._reports = reports
        self._rundir = RunDir(self._recipe.run.dir or "")
        self._skipped_steps = assignment.skipped_steps
        self._recent: deque[StepsDone | Validated] = deque(maxlen=_RECENT_REPORTS)
        layout = assignment.layout
        print(f"--- rank {self._rank} of {layout.workers}, pid {os.getpid()}, {time.ctime()}")
        device = torch.device("cpu")
        if assignment.device_type == "cuda":
            device = torch.device("cuda", self._rank % assignment.workers_per_machine)
            torch.cuda.set_device(device)
        self._free_gpu_bytes = free_gpu_bytes(device, assignment.free_gpu_bytes)
        torch.set_num_threads(self._threads(assignment.workers_per_machine))
        if self._recipe.train.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        store = dist.TCPStore(
            assignment.store_address, assignment.store_port, timeout=_COLLECTIVE_TIMEOUT
        )
        groups = join_groups(store, layout, self._rank, device, _COLLECTIVE_TIMEOUT)
        self._has_compiled = not self._recipe.train.compile
        if not self._has_compiled:
            limit_recompiling()
            load_compiled(self._rundir.compiled)
        with in_step(1):  # so that a bug in a task is tried only twice
            task = (
                load_task(self._recipe)
                if self._recipe.run.task
                else LanguageModel.of(stored, device)
            )
            self._learner = learner = build_learner(self._recipe, task, groups)
        self._audit = None
        if assignment.is_audited:
            self._audit = Audit(self._rundir.rank_log(self._rank, "audit"))
            learner.feed.training = self._audit.watching(learner.feed.training)  # type: ignore[method-assign, assignment]
        self._stage = Stage(self._learner.own_state())

    def _threads(self, workers_per_machine: int) -> int:
        if threads := self._recipe.cluster.threads_per_proc:
            return threads
        if os.environ.get("OMP_NUM_THREADS"):
            return torch.get_num_threads()
        cores = len(os.sched_getaffinity(0))
        cores = min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))
        return max(cores // workers_per_machine, 1)

    @endpoint
    def introduce(self) -> Introduction:
        return Introduction(os.getpid(), self._stage.size, self._free_gpu_bytes)

    @endpoint
    def prepare_to_save(self, plan: snapshots.SnapshotPlan | None) -> None:
        groups = self._learner.groups
        keeper = snapshots.Keeper(plan, self._rank, groups.layout, self._stage) if plan else None
        self._saver = Saver(self._stage, self._rank, groups.device, keeper)

    @endpoint
    def verify(self, directory: Path, records: list[FileRecord]) -> str | None:
        """Check this rank's share of the files."""
        return find_damage(directory, records[self._rank :: self._learner.groups.layout.workers])

    @endpoint
    def restore(self, directory: Path | None, position: Position) -> None:
        if directory is None:
            with in_step(1):
                self._learner.initialize()
        else:
            if problem := shards.find_mismatch(self._learner.state(), directory):
                raise InputError(
                    f"{directory.name} does not fit the model and optimizer: {problem}. "
                    "Change them back, or start a new run with another run.dir."
                )
            self._learner.restore(lambda state: shards.load(state, directory))
        self._begin_at(position)

    @endpoint
    def restore_snapshot(
        self, sources: list[list[tuple[int, Holding]]], position: Position, reports: bytes
    ) -> None:
        groups = self._learner.groups
        self._learner.restore(lambda own: snapshots.load(own, sources, groups.layout, self._rank))
        # No rank may stage a new state while another still reads the old.
        done = torch.zeros(1, device=groups.device)
        dist.all_reduce(done)
        done.item()
        if self._rank == 0:
            self._recent.extend(pickle.loads(reports))
        self._begin_at(position)

    def _begin_at(self, position: Position) -> None:
        self._stepper = Stepper(
            self._learner, position, self._skipped_steps, self._audit, self._report
        )
        if position.step:
            self._note_state("restored")

    @endpoint
    def train(self, last_step: int) -> None:
        self._stepper.train(last_step, self._saver.wait_for_copy)
        if not self._has_compiled and self._rank == 0:
            keep_compiled(self._rundir.compiled)
        self._has_compiled = True

    @endpoint
    def validate(self) -> None:
        position, began = self._stepper.settle(), time.perf_counter()
        with in_step(position.step):
            means, texts = self._learner.validate()
        total = position.training_seconds + time.perf_counter() - began
        position = replace(position, validation_loss=means["loss"], training_seconds=total)
        self._stepper.position = position
        self._report(Validated(position, {f"validation/{n}": v for n, v in means.items()}, texts))

    def _report(self, report: StepsDone | Validated) -> None:
        if self._rank == 0:
            self._reports.send(report)
            self._recent.append(report)

    @endpoint(explicit_response_port=True)
    def save(self, reply: Port[tuple[shards.Shard, Position] | str], directory: Path) -> None:
        """Replies from the background, with the shard or with what went wrong."""
        outcome = partial(answer_for, position := self._ready_to_stage())
        writing = self._saver.save(directory, position, pickle.dumps(list(self._recent)))
        writing.add_done_callback(lambda written: reply.send(outcome(written)))

    @endpoint(explicit_response_port=True)
    def snapshot(self, reply: Port[float | str]) -> None:
        """Replies from the background, with what it cost or with what went wrong."""
        position = self._ready_to_stage()
        keeping = self._saver.snapshot(position, pickle.dumps(list(self._recent)))
        keeping.add_done_callback(
            lambda kept: reply.send(str(kept.exception() or "") or kept.result())
        )

    def _ready_to_stage(self) -> Position:
        position = self._stepper.settle()
        if self._learner.optimizer.replaces_tensors and not self._stage.follow(
            self._learner.own_state()
        ):
            raise InputError(
                "run.task: the optimizer's state has changed in shape since its first step, so it "
                "cannot be saved. Choose an optimizer whose state is fixed."
            )
        self._note_state("staged")
        return position

    def _note_state(self, kind: str) -> None:
        if self._audit:
            step = self._stepper.position.step
            self._audit.note_state(kind, step, self._learner.state().values())
