"""The recipe's AdamW."""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from monarch_slurm import compat
from monarch_slurm.checkpoint.staging import StatePath
from monarch_slurm.recipe.schema import OptimizerSection

_KEYS = ("exp_avg", "exp_avg_sq", "step")


class AdamW:
    """Fused AdamW on a rank's local shards. It is elementwise, so DTensor would only cost time."""

    replaces_tensors = False

    def __init__(
        self, model: nn.Module, config: OptimizerSection, without: Container[str] = ()
    ) -> None:
        """`without` names the parameters that another optimizer updates."""
        self._parameters = {
            n: p for n, p in model.named_parameters() if p.requires_grad and n not in without
        }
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
        """The state, named as in torch's AdamW and sharded like the parameters."""
        return {(name, key): t for name, held in self._state.items() for key, t in held.items()}

    def rate(self, lr: float) -> float:
        return lr

    def after_load(self, loaded: dict[StatePath, Tensor]) -> None:
        """Do nothing, since a restore fills the tensors of `state` in place."""

    @torch.no_grad()
    def step(self, lr: float, divisor: Tensor, unused: Mapping[str, Tensor]) -> None:
        """Divide the gradients by `divisor`, and update the weights. Only matrices decay.

        A parameter is left alone if its entry in `unused` is 1. The kernel reads that entry, in
        the way that it skips a step after an overflow, so the host need not wait for it.
        """
        config = self._config
        calls: dict[tuple[bool, str], list[Any]] = {}
        for name, p in self._parameters.items():
            if p.grad is not None:
                row = map(compat.local_tensor, (p, p.grad, *(self._state[name][k] for k in _KEYS)))
                calls.setdefault((p.dim() > 1, name if name in unused else ""), []).append(row)
        for (is_matrix, name), rows in calls.items():
            weights, gradients, firsts, seconds, steps = map(list, zip(*rows, strict=True))
            adamw(
                weights, gradients, firsts, seconds, [], steps,
                lr=lr, beta1=config.beta1, beta2=config.beta2, eps=config.eps,
                weight_decay=config.weight_decay if is_matrix else 0.0,
                grad_scale=divisor, found_inf=unused.get(name),
                fused=True, amsgrad=False, maximize=False,
            )  # fmt: skip
