"""The actor that trains in each worker. It does what it is told, in the order it is told."""

import os
import pickle
import resource
import time
from collections import deque
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from monarch_slurm.actor import Actor, Port, current_rank, endpoint
from monarch_slurm.checkpoint import shards, snapshots
from monarch_slurm.checkpoint.manifest import FileRecord, Position, find_damage
from monarch_slurm.checkpoint.saver import Saver, answer_for
from monarch_slurm.checkpoint.staging import Stage
from monarch_slurm.checkpoint.vault import Holding
from monarch_slurm.recipe.layout import Layout
from monarch_slurm.recipe.stored import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.train.audit import Audit
from monarch_slurm.train.data import Samples
from monarch_slurm.train.devices import free_gpu_bytes
from monarch_slurm.train.learner import build_learner
from monarch_slurm.train.parallel import join_groups
from monarch_slurm.train.reports import Introduction, StepMetrics, StepsDone, Validated, note_step
from monarch_slurm.train.schedule import learning_rate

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
        self._position = Position()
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
        samples, self._audit = Samples(self._recipe, stored.corpus), None
        if assignment.is_audited:
            self._audit = Audit(RunDir(self._recipe.run.dir or "").rank_log(self._rank, "audit"))
            samples.training = self._audit.watching(samples.training)  # type: ignore[method-assign, assignment]
        self._learner = build_learner(self._recipe, samples, groups)
        # Replicas hold the same tensors, so they share out the saving of one copy.
        tensors = list(self._learner.state().items())
        own_tensors = tensors[self._rank // layout.shard :: layout.replicate]
        is_first_shard = self._rank % layout.shard == 0
        own_state = {path: t for path, t in own_tensors if is_first_shard or isinstance(t, DTensor)}
        # What is not sharded lies together, as every rank reads it.
        self._stage = Stage(dict(sorted(own_state.items(), key=lambda item: item[1].dim() > 0)))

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
        self._position = position
        if directory is None:
            self._learner.model.initialize(self._recipe.run.seed)
            return
        shards.load(self._learner.state(), directory)
        self._note_state("restored")

    @endpoint
    def restore_snapshot(
        self, sources: list[list[tuple[int, Holding]]], position: Position, reports: bytes
    ) -> None:
        self._position = position
        groups = self._learner.groups
        snapshots.load(self._learner.state(), sources, groups.layout, self._rank)
        # No rank may stage a new state while another still reads the old.
        done = torch.zeros(1, device=groups.device)
        dist.all_reduce(done)
        done.item()
        if self._rank == 0:
            self._recent.extend(pickle.loads(reports))
        self._note_state("restored")

    @endpoint
    def train(self, last_step: int) -> None:
        done = []
        while self._position.step < last_step:
            try:
                done.append(self._train_step())
            except Exception as error:
                note_step(error, self._position.step + 1)
                raise
        memory = self._peak_memory()
        for metrics in done:
            metrics.scalars["performance/memory_gib"] = memory / 2**30
        self._report(StepsDone(self._position, done))

    def _train_step(self) -> StepMetrics:
        began, before, batch = time.perf_counter(), self._position, self._recipe.train.global_batch
        step, samples = before.step + 1, before.samples + batch
        if step in self._skipped_steps:
            self._position = replace(before, step=step, samples=samples)
            return StepMetrics(step, time.perf_counter() - began, {"train/skipped": 1})
        waited = 0.0

        def wait_for_copy() -> None:
            nonlocal waited
            waited = -time.perf_counter()
            self._saver.wait_for_copy()
            waited += time.perf_counter()

        loss, norm = self._learner.step(step, range(before.samples, samples), wait_for_copy)
        seconds = time.perf_counter() - began
        total = before.training_seconds + seconds - waited
        self._position = replace(
            before, step=step, samples=samples, loss=loss, training_seconds=total
        )
        if self._audit:
            self._audit.note_step(step, loss)
        scalars = {
            "train/loss": loss,
            "train/learning_rate": learning_rate(self._recipe.optimizer, step),
            "train/grad_norm": norm,
            "performance/tokens_per_second": batch * self._recipe.model.seq_len / seconds,
        }
        return StepMetrics(step, seconds, scalars)

    @endpoint
    def validate(self) -> None:
        began, loss = time.perf_counter(), self._learner.validate()
        total = self._position.training_seconds + time.perf_counter() - began
        self._position = replace(self._position, validation_loss=loss, training_seconds=total)
        self._report(Validated(self._position))

    def _report(self, report: StepsDone | Validated) -> None:
        if self._rank == 0:
            self._reports.send(report)
            self._recent.append(report)

    @endpoint(explicit_response_port=True)
    def save(self, reply: Port[tuple[shards.Shard, Position] | str], directory: Path) -> None:
        """Replies from the background, with the shard or with what went wrong."""
        self._note_state("staged")
        outcome = partial(answer_for, self._position)
        writing = self._saver.save(directory, self._position, pickle.dumps(list(self._recent)))
        writing.add_done_callback(lambda written: reply.send(outcome(written)))

    @endpoint(explicit_response_port=True)
    def snapshot(self, reply: Port[float | str]) -> None:
        """Replies from the background, with what it cost or with what went wrong."""
        self._note_state("staged")
        keeping = self._saver.snapshot(self._position, pickle.dumps(list(self._recent)))
        keeping.add_done_callback(
            lambda kept: reply.send(str(kept.exception() or "") or kept.result())
        )

    def _note_state(self, kind: str) -> None:
        if self._audit:
            self._audit.note_state(kind, self._position.step, self._learner.state().values())

    def _peak_memory(self) -> int:
        """Of the worker that used the most: device memory on GPUs, else resident memory."""
        device = self._learner.groups.device
        if device.type == "cuda":
            own = torch.cuda.max_memory_reserved(device)
        else:
            own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        peak = torch.tensor(own, device=device)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        return int(peak.item())
