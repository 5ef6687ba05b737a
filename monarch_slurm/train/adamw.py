"""AdamW on a rank's own shards. It is elementwise, so DTensor's dispatch would only cost time."""

import torch
from torch.optim.adamw import adamw

from monarch_slurm.recipe.schema import OptimizerSection
from monarch_slurm.train.parallel import local_part

_KEYS = ("exp_avg", "exp_avg_sq", "step")


class AdamW:
    def __init__(self, model: torch.nn.Module, config: OptimizerSection) -> None:
        self._parameters = dict(model.named_parameters())
        self._config = config
        self.state = {
            name: {
                "step": torch.zeros((), device=parameter.device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
            for name, parameter in self._parameters.items()
        }
        """As torch's AdamW names it, and sharded like the parameters."""
        self._local = {
            name: [local_part(s[key]) for key in _KEYS] for name, s in self.state.items()
        }

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Uses up the gradients. Only matrices decay."""
        config = self._config
        for is_matrix in (True, False):
            rows = [
                (local_part(p), local_part(p.grad), *self._local[name])
                for name, p in self._parameters.items()
                if p.grad is not None and (p.dim() > 1) == is_matrix
            ]
            weights, gradients, firsts, seconds, steps = map(list, zip(*rows, strict=True))
            adamw(
                weights, gradients, firsts, seconds, [], steps,
                fused=True,
                amsgrad=False,
                maximize=False,
                beta1=config.beta1,
                beta2=config.beta2,
                lr=lr,
                weight_decay=config.weight_decay * is_matrix,
                eps=config.eps,
            )  # fmt: skip
        for parameter in self._parameters.values():
            parameter.grad = None
