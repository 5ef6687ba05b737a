"""The actor that trains in each worker. It does what it is told, in the order it is told."""

import os
import resource
import time
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from monarch_slurm.actor import Actor, Port, current_rank, endpoint
from monarch_slurm.checkpoint import shards
from monarch_slurm.checkpoint.manifest import FileRecord, Position, find_damage
from monarch_slurm.checkpoint.saver import Saver, saved_or_problem
from monarch_slurm.recipe.layout import Layout
from monarch_slurm.recipe.stored import StoredRecipe
from monarch_slurm.train.data import Samples
from monarch_slurm.train.learner import build_learner
from monarch_slurm.train.parallel import join_groups
from monarch_slurm.train.reports import StepMetrics, StepsDone, Validated
from monarch_slurm.train.schedule import learning_rate

# The controller finds hangs. Collectives only need a limit that does not get there first.
_COLLECTIVE_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class Assignment:
    layout: Layout
    device_type: str
    workers_per_machine: int
    store_address: str
    store_port: int


class Trainer(Actor):
    def __init__(
        self, stored: StoredRecipe, assignment: Assignment, reports: Port[StepsDone | Validated]
    ) -> None:
        self._recipe = stored.recipe
        self._rank = current_rank().rank
        self._reports = reports
        self._position = Position()
        layout = assignment.layout
        print(f"--- rank {self._rank} of {layout.workers}, pid {os.getpid()}, {time.ctime()}")
        device = torch.device("cpu")
        if assignment.device_type == "cuda":
            device = torch.device("cuda", self._rank % assignment.workers_per_machine)
            torch.cuda.set_device(device)
        torch.set_num_threads(self._threads(assignment.workers_per_machine))
        if self._recipe.train.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        store = dist.TCPStore(
            assignment.store_address, assignment.store_port, timeout=_COLLECTIVE_TIMEOUT
        )
        groups = join_groups(store, layout, self._rank, device, _COLLECTIVE_TIMEOUT)
        self._learner = build_learner(self._recipe, Samples(self._recipe, stored.corpus), groups)
        # Replicas hold the same tensors, so they share out the saving of one copy.
        tensors = list(self._learner.state().items())
        own_tensors = tensors[self._rank // layout.shard :: layout.replicate]
        is_first_shard = self._rank % layout.shard == 0
        own_state = {path: t for path, t in own_tensors if is_first_shard or isinstance(t, DTensor)}
        self._saver = Saver(own_state, self._rank, device)

    def _threads(self, workers_per_machine: int) -> int:
        if threads := self._recipe.cluster.threads_per_proc:
            return threads
        if os.environ.get("OMP_NUM_THREADS"):
            return torch.get_num_threads()
        cores = len(os.sched_getaffinity(0))
        cores = min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))
        return max(cores // workers_per_machine, 1)

    @endpoint
    def pid(self) -> int:
        return os.getpid()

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

    @endpoint
    def train(self, last_step: int) -> None:
        done = []
        while self._position.step < last_step:
            began = time.perf_counter()
            before = self._position
            step, samples = before.step + 1, before.samples + self._recipe.train.global_batch
            loss, norm = self._learner.step(
                step, range(before.samples, samples), self._saver.wait_for_copy
            )
            seconds = time.perf_counter() - began
            total = before.training_seconds + seconds
            self._position = replace(
                before, step=step, samples=samples, loss=loss, training_seconds=total
            )
            tokens = self._recipe.train.global_batch * self._recipe.model.seq_len
            scalars = {
                "train/loss": loss,
                "train/learning_rate": learning_rate(self._recipe.optimizer, step),
                "train/grad_norm": norm,
                "performance/tokens_per_second": tokens / seconds,
            }
            done.append(StepMetrics(step, seconds, scalars))
        memory = self._peak_memory()
        for metrics in done:
            metrics.scalars["performance/memory_gib"] = memory / 2**30
        if self._rank == 0:
            self._reports.send(StepsDone(self._position, done))

    @endpoint
    def validate(self) -> None:
        self._position = replace(self._position, validation_loss=self._learner.validate())
        if self._rank == 0:
            self._reports.send(Validated(self._position))

    @endpoint(explicit_response_port=True)
    def save(self, reply: Port[tuple[shards.Shard, Position] | str], directory: Path) -> None:
        """Replies from the background, with the shard or with what went wrong."""
        outcome = partial(saved_or_problem, self._rank, self._position)
        self._saver.save(directory).add_done_callback(lambda written: reply.send(outcome(written)))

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
