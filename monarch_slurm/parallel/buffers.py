"""State that is not sharded and has no gradient, such as batch norm's statistics.

As under DDP, rank 0's is everyone's after each step, so that one saved copy restores all exactly.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from monarch_slurm import compat
from monarch_slurm.checkpoint.staging import StatePath
from monarch_slurm.parallel.grad_sync import Communicator

_ALIGNMENT = 16


class SyncedBuffers:
    def __init__(
        self, live: Mapping[StatePath, Callable[[], Tensor]], device: torch.device
    ) -> None:
        """A module may replace a buffer, so each is looked up anew."""
        self._live = {path: look_up for path, look_up in live.items() if look_up().numel()}
        tensors = [look_up() for look_up in self._live.values()]
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
        self._flat = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        self._spans = [*zip(itertools.accumulate([0, *sizes]), tensors, strict=False)]
        self.agreed = dict(zip(self._live, self._views_of(self._flat), strict=True))
        """What is saved and restored. The next forward pass leaves it alone."""

    def _views_of(self, flat: Tensor) -> list[Tensor]:
        return [flat[at : at + t.nbytes].view(t.dtype).view(t.shape) for at, t in self._spans]

    def _current(self) -> list[Tensor]:
        return [look_up() for look_up in self._live.values()]

    @torch.no_grad()
    def agree(self) -> None:
        """Within the default process group."""
        if self.agreed:
            compat.foreach_copy_(list(self.agreed.values()), self._current())
            dist.broadcast(self._flat, 0)
            self.adopt()

    @torch.no_grad()
    def adopt(self) -> None:
        if self.agreed:
            compat.foreach_copy_(self._current(), list(self.agreed.values()))

    @torch.no_grad()
    def take_first_replicas(self, team: Communicator) -> None:
        """Where `agree` does not reach across replicas. `adopt` undoes it."""
        if self.agreed and team.is_apart:
            views = self._views_of(flat := torch.zeros_like(self._flat))
            if team.replica == team.working[0]:
                compat.foreach_copy_(views, self._current())
            team.add_up(flat)
            compat.foreach_copy_(self._current(), views)


class RecomputedBuffers:
    """Keeps activation checkpointing from updating buffers, such as batch norm's, a second time.

    During the backward pass the blocks hold copies from before the forward pass. So they compute
    what they did the first time, and what they write is thrown away.
    """

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        modules = dict.fromkeys(module for block in blocks for module in block.modules())
        self._places = [
            (module, name)
            for module in modules
            for name, _ in module.named_buffers(recurse=False)
            if compat.is_persistent_buffer(module, name)  # the others are constants and caches
        ]
        self._before: list[Tensor] = []

    def before_forward(self) -> None:
        if torch.is_grad_enabled():
            self._before = [getattr(module, name).clone() for module, name in self._places]

    @contextlib.contextmanager
    def during_backward(self) -> Iterator[None]:
        live = [getattr(module, name) for module, name in self._places]
        # One that the forward pass has resized is a cache, whose new size the module may rely on.
        pairs = zip(self._before, live, strict=True)
        self._put([was if was.shape == now.shape else now.clone() for was, now in pairs])
        try:
            yield
        finally:
            self._put(live)
            self._before = []

    def _put(self, tensors: list[Tensor]) -> None:
        for (module, name), tensor in zip(self._places, tensors, strict=True):
            setattr(module, name, tensor)


def buffers_of(
    model: nn.Module, *, all_of_them: bool
) -> Iterator[tuple[StatePath, Callable[[], Tensor]]]:
    """Those of its state dict, and perhaps the others, which are mostly constants and caches."""
    for name, _ in model.named_buffers(remove_duplicate=False):
        owner, _, leaf = name.rpartition(".")
        module, is_persistent = model.get_submodule(owner), compat.is_persistent_buffer(model, name)
        if is_persistent or all_of_them:
            yield ("model" if is_persistent else "buffers", name), partial(getattr, module, leaf)
