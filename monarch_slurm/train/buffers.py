"""State that is not sharded and has no gradient, such as batch norm's statistics.

As under DDP, rank 0's is everyone's after each step, so that one saved copy restores all exactly.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from monarch_slurm.checkpoint.staging import StatePath

_ALIGNMENT = 16


class Buffers:
    def __init__(
        self, live: Mapping[StatePath, Callable[[], Tensor]], device: torch.device
    ) -> None:
        """A module may replace a buffer, so each is looked up anew."""
        self._live = {path: look_up for path, look_up in live.items() if look_up().numel()}
        tensors = [look_up() for look_up in self._live.values()]
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
        self._flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        self.agreed = {
            path: part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for path, tensor, part in zip(
                self._live, tensors, self._flat.split(sizes), strict=False
            )
        }
        """What is saved and restored. The next forward pass leaves it alone."""

    @torch.no_grad()
    def agree(self) -> None:
        if self.agreed:
            torch._foreach_copy_(list(self.agreed.values()), [get() for get in self._live.values()])
            dist.broadcast(self._flat, 0)
            self.adopt()

    @torch.no_grad()
    def adopt(self) -> None:
        if self.agreed:
            torch._foreach_copy_([get() for get in self._live.values()], list(self.agreed.values()))


def buffers_of(
    model: nn.Module, *, all_of_them: bool
) -> Iterator[tuple[StatePath, Callable[[], Tensor]]]:
    """Those of its state dict, and perhaps the others, which are mostly constants and caches."""
    for name, _ in model.named_buffers(remove_duplicate=False):
        owner, _, leaf = name.rpartition(".")
        is_persistent = (
            leaf not in (module := model.get_submodule(owner))._non_persistent_buffers_set
        )
        if is_persistent or all_of_them:
            yield ("model" if is_persistent else "buffers", name), partial(getattr, module, leaf)
