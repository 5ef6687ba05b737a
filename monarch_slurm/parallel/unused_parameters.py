"""Finds the parameters that got no gradient on any rank, which torch's optimizers leave alone.

Ranks can only sum gradients that all of them have, so a missing one is filled with zeros before
the sum. Each rank therefore notes which gradients its own backward passes have made.
"""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from monarch_slurm import compat
from monarch_slurm.errors import InputError

_TIMEOUT = timedelta(days=1)  # the controller finds hangs long before


class UnusedParameters:
    """Keeps a flag for each parameter. The flags ride in an all-reduce that the step has anyway."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.is_padding = False
        """True during a backward pass that has no samples, and whose gradients do not count."""
        named = dict(model.named_parameters())
        self._names = {id(p): name for name, p in named.items() if p.requires_grad}
        self._frozen = {name: p for name, p in named.items() if not p.requires_grad}
        self._used: set[int] = set()
        self._no, self._yes = torch.zeros((), device=device), torch.ones((), device=device)
        for parameter in named.values():
            if parameter.requires_grad and not isinstance(parameter, DTensor):
                parameter.register_post_accumulate_grad_hook(self._note)
        for module in model.modules():
            if isinstance(module, FSDPModule):
                compat.watch_fsdp_gradients(module, self._note)

    def _note(self, parameter: Tensor) -> None:
        if not self.is_padding:
            self._used.add(id(parameter))

    def clear(self) -> None:
        """Reset the flags. Call this whenever the gradients are dropped."""
        self._used.clear()

    def flags_to_sum(self) -> list[Tensor]:
        """The tensors to sum over the ranks that share gradients, and then pass to `find`."""
        return [torch.stack([self._yes if used else self._no for used in self._flags()])]

    def find(self, totals: Sequence[Tensor]) -> dict[str, Tensor]:
        """For each parameter that this rank did not use: 1 if no other rank did either, else 0."""
        return self._unused(totals[0])

    def _flags(self) -> list[bool]:
        for name, parameter in self._frozen.items():
            if parameter.grad is not None:
                raise InputError(
                    f"run.task: {name} was frozen in model() and has a gradient now, but it has "
                    "no optimizer state and is not summed over the workers. Leave it trainable in "
                    "model(), and call requires_grad_(False) on it for as long as it should rest."
                )
        return [key in self._used for key in self._names]

    def _unused(self, counts: Tensor) -> dict[str, Tensor]:
        names = enumerate(self._names.items())
        places = {name: place for place, (key, name) in names if key not in self._used}
        is_unused = (counts == 0).float() if places else counts
        return {name: is_unused[place] for name, place in places.items()}


class UnusedParametersOnHost(UnusedParameters):
    """The variant for a task's own optimizer on GPUs, where only the host can skip a parameter.

    Reading the device's sum would stall the GPU, so the hosts sum the flags over gloo. A rank
    that has used all its parameters knows the answer, and does not wait for it.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__(model, device)
        self._group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        self._pending: dist.Work | None = None

    def flags_to_sum(self) -> list[Tensor]:
        return []

    def find(self, totals: Sequence[Tensor]) -> dict[str, Tensor]:
        if self._pending:
            self._pending.wait()
        flags = self._flags()
        counts = torch.tensor(flags, dtype=torch.float32)
        self._pending = dist.all_reduce(counts, group=self._group, async_op=all(flags))
        return self._unused(counts)
