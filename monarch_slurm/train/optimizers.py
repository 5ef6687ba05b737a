"""The recipe's AdamW, and a task's own optimizer, behind the same methods."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from monarch_slurm import compat
from monarch_slurm.checkpoint.staging import StatePath
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import OptimizerSection

_KEYS = ("exp_avg", "exp_avg_sq", "step")
_GROUP = "param_group "


class AdamW:
    """On a rank's own shards. It is elementwise, so DTensor's dispatch would only cost time."""

    replaces_tensors = False

    def __init__(self, model: nn.Module, config: OptimizerSection) -> None:
        self._parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self._config = config
        self._state = {
            name: {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            for name, parameter in self._parameters.items()
        }

    def state(self) -> dict[StatePath, Tensor]:
        """As torch's AdamW names it, and sharded like the parameters."""
        return {(name, key): t for name, held in self._state.items() for key, t in held.items()}

    def rate(self, lr: float) -> float:
        """What it makes of the recipe's."""
        return lr

    def adopt(self, loaded: dict[StatePath, Tensor]) -> None:
        """The tensors of `state` have been filled from a checkpoint."""

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor) -> None:
        """Divides the gradients, and uses them. Only matrices decay."""
        config = self._config
        for is_matrix in (True, False):
            rows = [
                map(compat.local_tensor, (p, p.grad, *(self._state[name][key] for key in _KEYS)))
                for name, p in self._parameters.items()
                if p.grad is not None and (p.dim() > 1) == is_matrix
            ]
            if not rows:
                continue
            weights, gradients, firsts, seconds, steps = map(list, zip(*rows, strict=True))
            adamw(
                weights, gradients, firsts, seconds, [], steps,
                fused=True,
                grad_scale=divisor,
                amsgrad=False,
                maximize=False,
                beta1=config.beta1,
                beta2=config.beta2,
                lr=lr,
                weight_decay=config.weight_decay * is_matrix,
                eps=config.eps,
            )  # fmt: skip


class TaskOptimizer:
    """torch's optimizers make their state in their first step, and a restore needs it before."""

    replaces_tensors = True

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, peak_lr: float) -> None:
        if not hasattr(optimizer, "param_groups"):
            raise InputError(
                f"run.task: optimizer() gave a {type(optimizer).__name__}. Return one optimizer; "
                "the recipe's `optimizer` section gives the schedule."
            )
        self._optimizer = optimizer
        self._parameters = dict(model.named_parameters())
        self._scales = [group["lr"] / peak_lr for group in optimizer.param_groups]
        own = {id(parameter) for parameter in self._parameters.values()}
        if any(id(p) not in own for group in optimizer.param_groups for p in group["params"]):
            raise InputError("run.task: optimizer(model) must take its parameters from that model.")
        for parameter in self._parameters.values():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        groups = [
            {key: _copied(value) for key, value in group.items()}
            for group in optimizer.param_groups
        ]
        self._update(lr=0)
        self._first_groups = groups
        model.zero_grad()
        self._is_placeholder = True

    def rate(self, lr: float) -> float:
        """Of the first group."""
        return float(lr * self._scales[0])

    def _holders(self) -> dict[str, dict[str, Any]]:
        """Some optimizers keep counters among a group's settings."""
        state, groups = self._optimizer.state, self._optimizer.param_groups
        holders = {name: state.get(weight, {}) for name, weight in self._parameters.items()}
        return holders | {f"{_GROUP}{number}": group for number, group in enumerate(groups)}

    def state(self) -> dict[StatePath, Tensor]:
        tensors: dict[StatePath, Tensor] = {}
        for name, held in self._holders().items():
            for key, value in held.items():
                if isinstance(value, int | float):
                    value = torch.tensor(value, dtype=torch.float64)
                if isinstance(value, Tensor):
                    tensors[name, key] = value
                elif value is not None and not name.startswith(_GROUP):
                    raise InputError(
                        f"run.task: the optimizer keeps a {type(value).__name__} as {key!r}, and "
                        "only tensors and numbers can be saved. Choose another optimizer."
                    )
        return tensors

    def adopt(self, loaded: dict[StatePath, Tensor]) -> None:
        self._is_placeholder, holders = False, self._holders()
        for (name, key), tensor in loaded.items():
            if not isinstance(was := holders[name][key], Tensor):
                value = float(tensor)
                holders[name][key] = type(was)(value) if value.is_integer() else value

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor) -> None:
        if self._is_placeholder:
            self._optimizer.state.clear()
            for group, first in zip(self._optimizer.param_groups, self._first_groups, strict=True):
                group.clear()
                group.update(first)
            self._is_placeholder = False
        gradients = [
            compat.local_tensor(p.grad) for p in self._parameters.values() if p.grad is not None
        ]
        compat.foreach_div_(gradients, divisor)
        self._update(lr)

    def _update(self, lr: float) -> None:
        for group, scale in zip(self._optimizer.param_groups, self._scales, strict=True):
            group["lr"] = lr * scale
        with compat.implicit_replication():  # scalar parameters are no DTensors
            self._optimizer.step()


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
