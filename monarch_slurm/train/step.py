"""One rank's model and optimizer, and the step that trains them. It knows nothing of actors."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from monarch_slurm.fault_points import FaultPoint, reach
from monarch_slurm.parallel.buffers import RecomputedBuffers
from monarch_slurm.parallel.grad_sync import Communicator, Gradients, sum_with
from monarch_slurm.parallel.mesh import WorkerMesh
from monarch_slurm.parallel.parallelize import build_model, reshard
from monarch_slurm.parallel.unused_parameters import UnusedParameters, UnusedParametersOnHost
from monarch_slurm.recipe.phases import batch_size_at
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.train.dataloader import BatchLoader, split_batch, to_device
from monarch_slurm.train.devices import uses_bf16
from monarch_slurm.train.metrics import (
    Metrics,
    add_to,
    agree_on,
    no_figures,
    nonzero,
    sum_together,
    weighted,
)
from monarch_slurm.train.optimizer import TaskOptimizer, learning_rate
from monarch_slurm.train.precision import has_16_bit_weights, upcast_to_fp32
from monarch_slurm.train.seeding import seed_randomness
from monarch_slurm.train.state import TrainState
from monarch_slurm.train.task import Task
from monarch_slurm.train.timing import StepTimer


@dataclass
class TrainEngine:
    recipe: Recipe
    task: Task
    feed: BatchLoader
    device: torch.device
    model: nn.Module
    state: TrainState
    gradients: Gradients
    unused: UnusedParameters | None
    recomputed_buffers: RecomputedBuffers
    autocast: Callable[[], contextlib.AbstractContextManager[Any]]
    team: Communicator
    shares: int
    """Of a batch, when all replicas work."""
    stopwatch: StepTimer
    note_read: Callable[[Sequence[int], Any], None] | None = None
    last_weight: Tensor = field(init=False)
    """What the last step's means are over. If it is 0, the step has no loss and no metrics."""

    def initialize(self) -> None:
        # Ranks that hold the same part draw the same numbers, and others draw others.
        # On GPUs DTensor sees to that, by offsets from one shared seed.
        part = self.team.place * (self.device.type == "cpu")
        seed_randomness(self.recipe.run.seed, "weights", part)
        with torch.no_grad():
            self.task.initialize(self.model)
            for weight in self.model.parameters():
                if weight.dim() == 0:  # never sharded, so all ranks need the same
                    dist.broadcast(weight.detach(), 0)
        self.state.buffers.agree()
        if self.state.outer:
            self.state.outer.initialize()

    def step(self, step: int, batch: range, before_update: Callable[[], None]) -> Metrics:
        """Train on the samples numbered `batch`, without waiting for the device.

        The state must not be saved unless the `loss` and `grad_norm` returned are finite.
        """
        reach(FaultPoint.STEP_START, self, step)
        team, state = self.team, self.state
        is_working = team.replica in team.working
        sums = self._accumulate(step, batch)
        gradients = self.gradients.of_replica()
        if team.layout.replicate > 1 and not state.outer:
            sum_with(team.add_up, gradients)
            state.buffers.take_first_replicas(team)
        # Ahead of a collective, after which each rank knows that all have staged the last state.
        before_update()
        flags = self.unused.terms() if self.unused else {}
        means, norm, divisor = self._vote_on_step(sums, gradients, len(batch), flags)
        counts = {name: means.pop(name) for name in flags}
        unused = self.unused.find(counts) if self.unused else {}
        if limit := self.recipe.optimizer.max_grad_norm:
            divisor = divisor * ((norm + 1e-6) / limit).clamp(min=1)
        seed_randomness(self.recipe.run.seed, step, "update")  # the same in all replicas
        if is_working or not state.outer:
            state.optimizer.step(learning_rate(self.recipe.optimizer, step), divisor, unused)
        with torch.no_grad():
            self.task.after_step(self.model, step)
        self._zero_grad()
        state.buffers.agree()
        self.stopwatch.end_step()
        reach(FaultPoint.STEP_END, self, step, means)
        return means

    def end_step(self, step: int) -> None:
        """Follows each step, even one that was skipped."""
        if outer := self.state.outer:
            outer.note_step(step)
            outer.synchronize(self.team)
        self.team.working = list(range(self.team.layout.replicate))

    def discard_step(self) -> None:
        """Undo the passes of a step that was interrupted before its update."""
        self._zero_grad()
        self.state.buffers.adopt()

    def _zero_grad(self) -> None:
        self.model.zero_grad()
        if self.unused:
            self.unused.clear()

    def validate(self) -> tuple[dict[str, float], list[str]]:
        """The loss and metrics on the held-out samples, and what the model writes."""
        sums = no_figures(self.device)
        batch, replicas = range(self.feed.validation_count), range(self.team.layout.replicate)
        with self._evaluating():
            for _, terms in self._passes(0, batch, self.feed.validation, replicas):
                self.stopwatch.start_part(None)
                add_to(sums, terms)
            with self.autocast():
                texts = self.task._texts(self.model, self.device)
        means = agree_on(self.team, sums)
        if not means.pop("weight").item():  # a mean over nothing is not 0
            return {}, texts
        return {name: mean.item() for name, mean in means.items()}, texts

    def _accumulate(self, step: int, batch: range) -> Metrics:
        sums = no_figures(self.device)
        self.stopwatch.begin_step()
        for numbers, terms in self._passes(step, batch, self.feed.training, self.team.working):
            self.stopwatch.start_part("backward")
            if self.unused:
                self.unused.is_padding = not numbers
            with self.recomputed_buffers.during_backward():
                (terms["loss"] / len(batch)).backward()
            self.stopwatch.start_part(None)
            add_to(sums, terms)
        return sums

    def _passes(
        self,
        step: int,
        batch: Sequence[int],
        read: Callable[[Sequence[int]], Any],
        replicas: Sequence[int],
    ) -> Iterator[tuple[Sequence[int], Metrics]]:
        """This rank's micro-batches, if these replicas share the batch: samples and figures."""
        team, shard = self.team, self.team.layout.shard
        if team.replica not in replicas or not batch:
            return
        share = replicas.index(team.replica) * shard + team.place // team.layout.tensor
        passes = split_batch(batch, len(replicas) * shard, share, self._micro_batch(step))
        for index, numbers in enumerate(passes):
            # FSDP needs every rank in every pass, so an idle one runs a sample of weight zero.
            run = numbers or batch[:1]
            with self.stopwatch.reading(len(run)):
                if step:
                    reach(FaultPoint.MICRO_BATCH_READ, numbers)
                inputs = read(run)
            if self.note_read and step:
                self.note_read(numbers, inputs)
            inputs = to_device(inputs, self.device)
            seed_randomness(self.recipe.run.seed, step, run[0])
            if self.recipe.parallel.zero_stage == 2 and isinstance(self.model, FSDPModule):
                self.model.set_reshard_after_backward(index == len(passes) - 1)
            self.stopwatch.start_part("forward")
            self.recomputed_buffers.before_forward()
            with self.autocast():
                result = self.task.loss(self.model, inputs)
            yield numbers, weighted(result, len(numbers), self.device)

    def _micro_batch(self, step: int) -> int:
        """It stays when a replica is away. Validation, as step 0, has the same in every phase."""
        return self.recipe.train.micro_batch or -(-batch_size_at(self.recipe, step) // self.shares)

    def _vote_on_step(
        self, sums: Metrics, gradients: list[Tensor], size: int, flags: Metrics
    ) -> tuple[Metrics, Tensor, Tensor]:
        """The figures to report, and the norm and divisor of this replica's gradients.

        Among the figures are the sums of `flags` over the ranks that share those gradients.
        """
        square, team, layout = self.gradients.own_square(gradients), self.team, self.team.layout
        if self.state.outer:
            own = [sums["weight"] / layout.tensor, square, *flags.values()]
            weight, square, *counts = sum_together(_sum_in_replica, own)
            divisor = nonzero(weight) / size
            norm, workers = square.sqrt() / divisor, len(team.working) * layout.per_replica
            means = agree_on(team, sums, grad_norm=norm / workers)
            means |= zip(flags, counts, strict=True)
        else:
            means = agree_on(team, sums, grad_norm=square / layout.replicate, **flags)
            divisor = nonzero(means["weight"]) / size
            norm = means["grad_norm"] = means["grad_norm"].sqrt() / divisor
        self.last_weight = means.pop("weight")
        return means, norm, divisor

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        # Each new shape would be compiled, and use up the few that torch allows.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
        reshard(self.model)
        for module, was_training in modes:
            module.training = was_training


def _sum_in_replica(flat: Tensor) -> Tensor:
    dist.all_reduce(flat)
    return flat


def build_engine(recipe: Recipe, task: Task, groups: WorkerMesh, shares: int = 0) -> TrainEngine:
    """Then initialize or restore it. Give the `shares` of a batch if `groups` lacks some."""
    device, is_bf16 = groups.device, uses_bf16(recipe, groups.device)
    fsdp_casts = is_bf16 and task._casts_parameters and groups.layout.per_replica > 1
    seed_randomness(recipe.run.seed, "data")
    feed = task._feed()
    model = build_model(task, groups, torch.bfloat16 if fsdp_casts else None)
    # The task of a 16-bit model may feed it 16-bit inputs, which fp32 weights take under autocast.
    is_bf16 |= recipe.train.precision == "auto" and has_16_bit_weights(model)
    upcast_to_fp32(model, has_autocast=is_bf16)
    state = TrainState(task, feed, model, device)
    # Replicas that live apart read each vote on the host anyway, and a CPU has no queue to stall.
    would_stall = device.type == "cuda" and not recipe.has_separate_replicas
    is_on_host = would_stall and isinstance(state.optimizer, TaskOptimizer)
    find_unused = UnusedParametersOnHost if is_on_host else UnusedParameters
    is_recomputed = recipe.train.activation_checkpointing != "none"
    return TrainEngine(
        recipe=recipe,
        task=task,
        feed=feed,
        device=device,
        model=model,
        state=state,
        gradients=Gradients(model, groups),
        unused=None if task._uses_all_parameters else find_unused(model, device),
        recomputed_buffers=RecomputedBuffers(
            (list(task.blocks(model)) or [model]) if is_recomputed else []
        ),
        autocast=partial(
            torch.autocast, device.type, torch.bfloat16, enabled=is_bf16 and not fsdp_casts
        ),
        team=Communicator(groups.layout, groups.rank, groups.along("replicate")),
        shares=shares or groups.layout.data_parallel,
        stopwatch=StepTimer(model, device),
    )
