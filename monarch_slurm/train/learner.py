"""One rank's model and optimizer, and the step that trains them. It knows nothing of actors."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn import functional

from monarch_slurm.checkpoint.staging import StatePath
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.train.adamw import AdamW
from monarch_slurm.train.data import Samples, split_batch
from monarch_slurm.train.llama import Llama
from monarch_slurm.train.parallel import Groups, local_part, shard_model, sum_over_replicas
from monarch_slurm.train.reports import NonFiniteLossError
from monarch_slurm.train.schedule import learning_rate


@dataclass(frozen=True)
class Learner:
    recipe: Recipe
    samples: Samples
    groups: Groups
    model: Llama
    optimizer: AdamW
    dtype: torch.dtype

    def step(
        self, step: int, batch: range, before_update: Callable[[], None]
    ) -> tuple[float, float]:
        """Train on the samples numbered `batch`. Returns the loss and the norm before clipping."""
        own_loss = torch.zeros((), device=self.groups.device)
        for loss in self._losses(batch, self.samples.training):
            loss.backward()
            own_loss += loss.detach()
        gradients = [local_part(p.grad) for p in self.model.parameters() if p.grad is not None]
        if self.groups.replicas:
            sum_over_replicas(gradients, self.groups.replicas)
        # Ahead of a collective, after which each rank knows that all have staged the last state.
        before_update()
        total_loss, norm = self._agree_on(own_loss, gradients)
        if not math.isfinite(total_loss + norm):  # before the update, so bad weights never exist
            raise NonFiniteLossError(step, total_loss, norm)
        limit = self.recipe.optimizer.max_grad_norm
        if limit is not None and norm > limit:
            torch._foreach_mul_(gradients, limit / (norm + 1e-6))
        self.optimizer.step(learning_rate(self.recipe.optimizer, step))
        return total_loss, norm

    @torch.no_grad()
    def validate(self) -> float:
        everything = range(self.samples.validation_count)
        loss = torch.stack(list(self._losses(everything, self.samples.validation))).sum()
        dist.all_reduce(loss)
        if isinstance(self.model, FSDPModule):
            self.model.reshard()  # a forward pass with no backward leaves the root unsharded
        return loss.item()

    def state(self) -> dict[StatePath, torch.Tensor]:
        """The live tensors that a checkpoint holds."""
        named = list(self.model.named_parameters())
        return {("model", name): parameter for name, parameter in named} | {
            ("optimizer", "state", name, key): tensor
            for name, _ in named
            for key, tensor in self.optimizer.state[name].items()
        }

    def _losses(
        self, batch: range, read: Callable[[Sequence[int]], torch.Tensor]
    ) -> Iterator[torch.Tensor]:
        """This rank's terms of the mean loss over `batch`, one for each micro-batch."""
        train, groups = self.recipe.train, self.groups
        micro_batch = train.micro_batch or -(-train.global_batch // groups.layout.workers)
        for numbers in split_batch(batch, groups.layout.workers, groups.rank, micro_batch):
            # FSDP needs every rank in every pass, so an idle one runs a sample of weight zero.
            tokens = read(numbers or batch[:1]).to(groups.device)
            weight = 1 / (len(batch) * self.recipe.model.seq_len) if numbers else 0.0
            cast_here = self.dtype != torch.float32 and groups.shards is None  # else FSDP casts
            with torch.autocast(groups.device.type, torch.bfloat16, enabled=cast_here):
                logits = self.model(tokens[:, :-1])
            yield weight * functional.cross_entropy(
                logits.float().flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum"
            )

    def _agree_on(
        self, own_loss: torch.Tensor, gradients: list[torch.Tensor]
    ) -> tuple[float, float]:
        """The global loss and gradient norm, in one collective and one wait for the device."""
        own_square = torch.nn.utils.get_total_norm(gradients, foreach=True).square()
        totals = torch.stack([own_loss, own_square])
        dist.all_reduce(totals)
        loss, square = totals.tolist()
        return loss, math.sqrt(square / self.groups.layout.replicate)


def build_learner(recipe: Recipe, samples: Samples, groups: Groups) -> Learner:
    """The weights are left unset: initialize the model, or load a checkpoint into `state()`."""
    precision = recipe.train.precision
    use_bf16 = precision == "bf16" or (precision == "auto" and groups.device.type == "cuda")
    dtype = torch.bfloat16 if use_bf16 else torch.float32
    with torch.device("meta"):
        model = Llama(recipe.model)
    if groups.shards:
        shard_model(model, groups.shards, dtype)
    model.to_empty(device=groups.device)
    return Learner(recipe, samples, groups, model, AdamW(model, recipe.optimizer), dtype)
