"""One rank's model and optimizer, and the step that trains them. It knows nothing of actors."""

import contextlib
import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from monarch_slurm.checkpoint.staging import StatePath, is_saved_by
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.train.buffers import Buffers, buffers_of
from monarch_slurm.train.devices import uses_bf16
from monarch_slurm.train.feed import DatasetFeed, Feed, seed_randomness, split_batch, to_device
from monarch_slurm.train.gradients import Gradients, sum_with
from monarch_slurm.train.mesh import Groups
from monarch_slurm.train.optimizers import AdamW, TaskOptimizer
from monarch_slurm.train.outer import OuterOptimizer
from monarch_slurm.train.parallel import build_model, reshard
from monarch_slurm.train.schedule import learning_rate
from monarch_slurm.train.stopwatch import Stopwatch
from monarch_slurm.train.task import Task
from monarch_slurm.train.team import Team

INNER = "replicas"
"""Under DiLoCo, the key of each replica's own state."""
_BALLOT_SIZE = 64
_EPOCH = ("data", "samples_per_epoch")
_OPTIMIZER = ("optimizer", "state")

Figures = dict[str, Tensor]
"""By name, on the device."""


class Work(NamedTuple):
    """A rank's passes so far in a step."""

    sums: Figures
    numbers: list[int]


@dataclass
class Learner:
    recipe: Recipe
    task: Task
    feed: Feed
    groups: Groups
    model: nn.Module
    optimizer: AdamW | TaskOptimizer
    gradients: Gradients
    buffers: Buffers
    more_state: dict[StatePath, Tensor]
    autocast: Callable[[], contextlib.AbstractContextManager[Any]]
    team: Team
    micro_batch: int
    stopwatch: Stopwatch
    outer: OuterOptimizer | None
    note_read: Callable[[Sequence[int], Any], None] | None = None
    unfinished: Work | None = None
    """What the gradients hold, while they could still go into another sum."""

    def step(self, step: int, batch: range, before_update: Callable[[], None]) -> Figures:
        """Train on the samples numbered `batch`, without waiting for the device.

        The state must not be saved unless the `loss` and `grad_norm` returned are finite.
        """
        team, watch = self.team, self.stopwatch
        is_working = team.replica in team.working
        work = self.unfinished or Work(
            dict.fromkeys(("weight", "loss"), torch.zeros((), device=self.groups.device)), []
        )
        if work.numbers and self.note_read:
            self.note_read(work.numbers, None)
        left = [number for number in batch if number not in team.done] if team.done else batch
        watch.begin_step()
        for numbers, terms in self._passes(step, left, self.feed.training, team.working):
            watch.turn_to("backward")
            (terms["loss"] / len(batch)).backward()
            watch.turn_to(None)
            _add(work.sums, terms)
            work.numbers.extend(numbers)
        gradients, self.unfinished = self.gradients.of_replica(), work if is_working else None
        if team.layout.replicate > 1 and not self.outer:
            sum_with(self._add_up, gradients)
            self.buffers.take_first_replicas(team)
        # Ahead of a collective, after which each rank knows that all have staged the last state.
        before_update()
        means, norm, divisor = self._vote_on_step(work.sums, gradients, len(batch))
        self.unfinished = None
        if limit := self.recipe.optimizer.max_grad_norm:
            divisor = divisor * ((norm + 1e-6) / limit).clamp(min=1)
        if is_working or not self.outer:
            seed_randomness(self.recipe.run.seed, step, "update")  # the same in all replicas
            self.optimizer.step(learning_rate(self.recipe.optimizer, step), divisor)
            with torch.no_grad():
                self.task.after_step(self.model, step)
        self.model.zero_grad()
        self.buffers.agree()
        watch.end_step()
        return means

    def _add_up(self, flat: Tensor) -> None:
        self.team.add_up(flat)
        self.unfinished = None  # the gradients are no longer this replica's alone

    def _vote_on_step(
        self, sums: Figures, gradients: list[Tensor], size: int
    ) -> tuple[Figures, Tensor, Tensor]:
        """The figures to report, and the norm and divisor of this replica's gradients."""
        square, layout = self.gradients.own_square(gradients), self.team.layout
        if self.outer:
            dist.all_reduce(own := torch.stack([sums["weight"] / layout.tensor, square]))
            divisor = _nonzero(own[0]) / size
            norm, workers = own[1].sqrt() / divisor, len(self.team.working) * layout.per_replica
            means = self._agree_on(sums, grad_norm=norm / workers)
        else:
            means = self._agree_on(sums, grad_norm=square / layout.replicate)
            divisor = means["weight"] / size
            norm = means["grad_norm"] = means["grad_norm"].sqrt() / divisor
        del means["weight"]
        return means, norm, divisor

    def end_step(self, step: int) -> None:
        """Follows each step, even one that was skipped."""
        if self.outer:
            self.outer.note_step(step)
            self.synchronize()
        self.team.working, self.team.done = list(range(self.team.layout.replicate)), frozenset()

    def synchronize(self) -> None:
        if self.outer:
            self.outer.synchronize(self.team)

    def take_up_work(self, *, keeps_it: bool) -> None:
        """Of a step that was not voted on."""
        if keeps_it:
            self.gradients.unsum_scalars()
        else:
            self.unfinished = None
            self.model.zero_grad()
            self.buffers.adopt()

    def validate(self) -> tuple[dict[str, float], list[str]]:
        """The loss and metrics on the held-out samples, and what the model writes."""
        sums: Figures = {}
        with self._evaluating():
            batch, replicas = range(self.feed.validation_count), range(self.team.layout.replicate)
            for _, terms in self._passes(0, batch, self.feed.validation, replicas):
                self.stopwatch.turn_to(None)
                _add(sums, terms)
            with self.autocast():
                texts = self.task._texts(self.model, self.groups.device)
        means = self._agree_on(sums)
        return {name: mean.item() for name, mean in means.items() if name != "weight"}, texts

    def state(self, saved_replicas: int = 0) -> dict[StatePath, Tensor]:
        """The tensors that a checkpoint holds. To read one, say how many replicas wrote it."""
        if not self.outer:
            return self._trained_state()
        number = str(self.team.replica % (saved_replicas or self.team.layout.replicate))
        inner = self._trained_state().items()
        return self.outer.state | {(INNER, number, *path): tensor for path, tensor in inner}

    def common_state(self) -> dict[StatePath, Tensor]:
        """What should be identical in all replicas."""
        return self.outer.state if self.outer else self._trained_state()

    def _trained_state(self) -> dict[StatePath, Tensor]:
        weights = self.model.named_parameters(remove_duplicate=False)
        return (
            {("model", name): weight for name, weight in weights}
            | {(*_OPTIMIZER, *path): tensor for path, tensor in self.optimizer.state().items()}
            | self.buffers.agreed
            | self.more_state
        )

    def own_state(self) -> dict[StatePath, Tensor]:
        """Replicas hold the same tensors, so they share out the saving of one copy."""
        team, own = self.team, []
        loads = [(0, number) for number in range(team.layout.replicate)]
        for path, tensor in sorted(self.state().items(), key=lambda item: -item[1].numel()):
            load, saver = loads[0]
            if path[0] != INNER:
                heapq.heapreplace(loads, (load + tensor.numel(), saver))
            if (path[0] == INNER or saver == team.replica) and is_saved_by(team.place, tensor):
                own.append((path, tensor))
        return dict(own)  # the scalars, which every rank reads, so lie together at the end

    def initialize(self) -> None:
        # Ranks that hold the same part draw the same numbers, and others draw others.
        part = self.team.place
        seed_randomness(self.recipe.run.seed, "weights", part * (self.groups.device.type == "cpu"))
        with torch.no_grad():
            self.task.initialize(self.model)
            for weight in self.model.parameters():
                if weight.dim() == 0:  # never sharded, so all ranks need the same
                    dist.broadcast(weight.detach(), 0)
        self.buffers.agree()
        if self.outer:
            self.outer.initialize()

    def restore(
        self, fill: Callable[[dict[StatePath, Tensor]], None], saved_replicas: int = 0
    ) -> None:
        fill(state := self.state(saved_replicas))
        state = {path[2:] if path[0] == INNER else path: tensor for path, tensor in state.items()}
        self.buffers.adopt()
        self.optimizer.adopt({path[2:]: t for path, t in state.items() if path[:2] == _OPTIMIZER})
        if (
            isinstance(self.feed, DatasetFeed)
            and (saved := int(state[_EPOCH])) != self.feed.per_epoch
        ):
            raise InputError(
                f"The task had {saved} samples to train on, and now has {self.feed.per_epoch}, "
                "which would change their order. Change that back, or choose another run.dir."
            )

    def _passes(
        self,
        step: int,
        batch: Sequence[int],
        read: Callable[[Sequence[int]], Any],
        replicas: Sequence[int],
    ) -> Iterator[tuple[Sequence[int], Figures]]:
        """For each of this rank's micro-batches: its samples, its weight and its weighted means."""
        team, groups, shard = self.team, self.groups, self.team.layout.shard
        if team.replica not in replicas or not batch:
            return
        share = replicas.index(team.replica) * shard + team.place // team.layout.tensor
        passes = split_batch(batch, len(replicas) * shard, share, self.micro_batch)
        for index, numbers in enumerate(passes):
            # FSDP needs every rank in every pass, so an idle one runs a sample of weight zero.
            run = numbers or batch[:1]
            inputs = self.stopwatch.time_reading(partial(read, run), len(run))
            if self.note_read and step:
                self.note_read(numbers, inputs)
            inputs = to_device(inputs, groups.device)
            seed_randomness(self.recipe.run.seed, step, run[0])
            self.stopwatch.turn_to("forward")
            if self.recipe.parallel.zero_stage == 2 and isinstance(self.model, FSDPModule):
                self.model.set_reshard_after_backward(index == len(passes) - 1)
            with self.autocast():
                means = _as_figures(self.task.loss(self.model, inputs), groups.device)
            weight = means.pop("weight", None)
            weight = torch.full_like(means["loss"], len(numbers)) if weight is None else weight
            weight = weight.detach() * bool(numbers)
            # A mean over nothing may well be NaN.
            terms = {name: mean.where(weight != 0, 0) * weight for name, mean in means.items()}
            yield numbers, terms | {"weight": weight}

    def _agree_on(self, sums: Figures, **terms: Tensor) -> Figures:
        """In one collective: the global means, and the sums of the weight and of `terms`."""
        names = ["weight", "loss", *sorted(sums.keys() - {"weight", "loss"})]
        own = torch.stack([sums[name] for name in names]) / self.team.layout.tensor
        flat = torch.cat([*(term[None] for term in terms.values()), own])
        if self.team.is_apart:  # a replica that is joining does not know the metrics
            if len(flat) > _BALLOT_SIZE:
                raise InputError("run.task: with replicas apart, loss() may give up to 60 metrics.")
            flat = nn.functional.pad(flat, (0, _BALLOT_SIZE - len(flat)))
        totals = dict(zip([*terms, *names], self.team.vote(flat), strict=False))
        weight = _nonzero(totals["weight"])
        return totals | {name: totals[name] / weight for name in names} | {"weight": weight}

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


def _nonzero(weight: Tensor) -> Tensor:
    """A batch may count for nothing."""
    return weight.where(weight != 0, 1)


def _as_figures(result: Any, device: torch.device) -> Figures:
    named = result if isinstance(result, Mapping) else {"loss": result}
    if not isinstance(named.get("loss"), Tensor):
        raise InputError("run.task: loss() must return a tensor, or a dict with one as 'loss'.")
    figures = {}
    for name, value in named.items():
        if isinstance(value, int | float):
            value = torch.full((), value, device=device)
        if not isinstance(value, Tensor) or value.numel() != 1 or name == "grad_norm":
            raise InputError(
                f"run.task: loss() gave {name!r}, which is not a single number or is a name of "
                "ours. Return means over the micro-batch."
            )
        figures[name] = value.reshape(()).to(device, torch.float32)
    return figures


def _add(sums: Figures, terms: Figures) -> None:
    for name, term in terms.items():
        sums[name] = sums[name] + term.detach() if name in sums else term.detach()


def build_learner(recipe: Recipe, task: Task, groups: Groups, shares: int = 0) -> Learner:
    """Then call `initialize` or `restore`. Give the `shares` of a batch if `groups` lacks some."""
    device, is_bf16 = groups.device, uses_bf16(recipe, groups.device)
    fsdp_casts = is_bf16 and task._casts_parameters and groups.layout.per_replica > 1
    seed_randomness(recipe.run.seed, "data")
    feed = task._feed()
    model = build_model(task, groups, torch.bfloat16 if fsdp_casts else None)
    own_optimizer = task.optimizer(model)
    extras = {("task", name): tensor for name, tensor in task.state(model).items()}
    if not all(isinstance(tensor, Tensor) for tensor in extras.values()):
        raise InputError("run.task: state() must give tensors. Keep a number as torch.zeros(()).")
    sharded: dict[StatePath, Tensor] = {p: t for p, t in extras.items() if isinstance(t, DTensor)}
    whole = {path: partial(extras.__getitem__, path) for path in extras if path not in sharded}
    # What `initialize` has set can only come back from a checkpoint.
    buffers = buffers_of(model, all_of_them=type(task).initialize is not Task.initialize)
    if isinstance(feed, DatasetFeed):
        sharded[_EPOCH] = torch.tensor(feed.per_epoch)
    unsharded = Buffers(dict(buffers) | whole, device)
    share = -(-recipe.train.global_batch // (shares or groups.layout.data_parallel))
    return Learner(
        recipe=recipe,
        task=task,
        feed=feed,
        groups=groups,
        model=model,
        optimizer=TaskOptimizer(model, own_optimizer, recipe.optimizer.lr)
        if own_optimizer
        else AdamW(model, recipe.optimizer),
        gradients=Gradients(model, groups),
        buffers=unsharded,
        team=Team(groups, groups.layout, groups.rank),
        micro_batch=recipe.train.micro_batch or share,  # it stays when a replica is away
        stopwatch=Stopwatch(model, device),
        outer=OuterOptimizer(recipe, model, unsharded) if recipe.is_diloco else None,
        more_state=sharded,
        autocast=partial(
            torch.autocast, device.type, torch.bfloat16, enabled=is_bf16 and not fsdp_casts
        ),
    )
