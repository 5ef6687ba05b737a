"""One rank's model and optimizer, and the step that trains them. It knows nothing of actors."""

import contextlib
import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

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
from monarch_slurm.train.gradients import Gradients
from monarch_slurm.train.mesh import Groups
from monarch_slurm.train.optimizers import AdamW, TaskOptimizer
from monarch_slurm.train.parallel import build_model, reshard
from monarch_slurm.train.schedule import learning_rate
from monarch_slurm.train.task import Task

_EPOCH = ("data", "samples_per_epoch")
_OPTIMIZER = ("optimizer", "state")

Figures = dict[str, Tensor]
"""By name, on the device."""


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

    def step(self, step: int, batch: range, before_update: Callable[[], None]) -> Figures:
        """Train on the samples numbered `batch`, without waiting for the device.

        The state must not be saved unless the `loss` and `grad_norm` returned are finite.
        """
        sums: Figures = {}
        for terms in self._passes(step, batch, self.feed.training):
            (terms["loss"] / len(batch)).backward()
            _add(sums, terms)
        gradients = self.gradients.summed()
        # Ahead of a collective, after which each rank knows that all have staged the last state.
        before_update()
        means = self._agree_on(sums, square=self.gradients.own_square(gradients))
        divisor = means.pop("weight") / len(batch)
        norm = means["grad_norm"] = means.pop("square").sqrt() / divisor
        if limit := self.recipe.optimizer.max_grad_norm:
            divisor = divisor * ((norm + 1e-6) / limit).clamp(min=1)
        self.optimizer.step(learning_rate(self.recipe.optimizer, step), divisor)
        self.model.zero_grad()
        with torch.no_grad():
            self.task.after_step(self.model, step)
        self.buffers.agree()
        return means

    def validate(self) -> tuple[dict[str, float], list[str]]:
        """The loss and metrics on the held-out samples, and what the model writes."""
        sums: Figures = {}
        with self._evaluating():
            for terms in self._passes(0, range(self.feed.validation_count), self.feed.validation):
                _add(sums, terms)
            with self.autocast():
                texts = self.task._texts(self.model, self.groups.device)
        means = self._agree_on(sums)
        return {name: mean.item() for name, mean in means.items() if name != "weight"}, texts

    def state(self) -> dict[StatePath, Tensor]:
        """The tensors that a checkpoint holds."""
        weights = self.model.named_parameters(remove_duplicate=False)
        return (
            {("model", name): weight for name, weight in weights}
            | {(*_OPTIMIZER, *path): tensor for path, tensor in self.optimizer.state().items()}
            | self.buffers.agreed
            | self.more_state
        )

    def own_state(self) -> dict[StatePath, Tensor]:
        """Replicas hold the same tensors, so they share out the saving of one copy."""
        layout = self.groups.layout
        replica, place = divmod(self.groups.rank, layout.per_replica)
        own, loads = [], [(0, number) for number in range(layout.replicate)]
        for path, tensor in sorted(self.state().items(), key=lambda item: -item[1].numel()):
            load, least_loaded = loads[0]
            heapq.heapreplace(loads, (load + tensor.numel(), least_loaded))
            if least_loaded == replica and is_saved_by(place, tensor):
                own.append((path, tensor))
        return dict(own)  # the scalars, which every rank reads, so lie together at the end

    def initialize(self) -> None:
        # Ranks that hold the same part draw the same numbers, and others draw others.
        part = self.groups.rank % self.groups.layout.per_replica
        seed_randomness(self.recipe.run.seed, "weights", part * (self.groups.device.type == "cpu"))
        with torch.no_grad():
            self.task.initialize(self.model)
            for weight in self.model.parameters():
                if weight.dim() == 0:  # never sharded, so all ranks need the same
                    dist.broadcast(weight.detach(), 0)
        self.buffers.agree()

    def restore(self, fill: Callable[[dict[StatePath, Tensor]], None]) -> None:
        fill(state := self.state())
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
        self, step: int, batch: range, read: Callable[[Sequence[int]], Any]
    ) -> Iterator[Figures]:
        """For each of this rank's micro-batches: its weight, and its means times that weight."""
        train, groups = self.recipe.train, self.groups
        shares = groups.layout.data_parallel
        micro_batch = train.micro_batch or -(-train.global_batch // shares)
        passes = split_batch(batch, shares, groups.share, micro_batch)
        for index, numbers in enumerate(passes):
            # FSDP needs every rank in every pass, so an idle one runs a sample of weight zero.
            inputs = to_device(read(numbers or batch[:1]), groups.device)
            seed_randomness(self.recipe.run.seed, step, numbers.start)
            if self.recipe.parallel.zero_stage == 2 and isinstance(self.model, FSDPModule):
                self.model.set_reshard_after_backward(index == len(passes) - 1)
            with self.autocast():
                means = _as_figures(self.task.loss(self.model, inputs), groups.device)
            weight = means.pop("weight", None)
            weight = torch.full_like(means["loss"], len(numbers)) if weight is None else weight
            weight = weight.detach() * bool(numbers)
            terms = {name: mean.where(weight != 0, 0) * weight for name, mean in means.items()}
            yield terms | {"weight": weight}  # a mean over nothing may well be NaN

    def _agree_on(self, sums: Figures, **terms: Tensor) -> Figures:
        """In one collective: the global means, and the sums of the weight and of `terms`."""
        names = sorted(sums)
        own = torch.stack([sums[name] for name in names]) / self.groups.layout.tensor
        flat = torch.cat([own, *(term[None] for term in terms.values())])
        dist.all_reduce(flat)
        totals = dict(zip([*names, *terms], flat, strict=True))
        weight = totals["weight"].where(totals["weight"] != 0, 1)  # a batch may count for nothing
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


def _as_figures(result: Any, device: torch.device) -> Figures:
    named = result if isinstance(result, Mapping) else {"loss": result}
    if not isinstance(named.get("loss"), Tensor):
        raise InputError("run.task: loss() must return a tensor, or a dict with one as 'loss'.")
    figures = {}
    for name, value in named.items():
        if isinstance(value, int | float):
            value = torch.full((), value, device=device)
        if not isinstance(value, Tensor) or value.numel() != 1 or name in ("grad_norm", "square"):
            raise InputError(
                f"run.task: loss() gave {name!r}, which is not a single number or is a name of "
                "ours. Return means over the micro-batch."
            )
        figures[name] = value.reshape(()).to(device, torch.float32)
    return figures


def _add(sums: Figures, terms: Figures) -> None:
    for name, term in terms.items():
        sums[name] = sums[name] + term.detach() if name in sums else term.detach()


def build_learner(recipe: Recipe, task: Task, groups: Groups) -> Learner:
    """Then call `initialize` or `restore`."""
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
        buffers=Buffers(dict(buffers) | whole, device),
        more_state=sharded,
        autocast=partial(
            torch.autocast, device.type, torch.bfloat16, enabled=is_bf16 and not fsdp_casts
        ),
    )
