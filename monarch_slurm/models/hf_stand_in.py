"""Gives a model of any size random weights that take almost no memory, and little time to apply.

A large weight is a view of one small pool of numbers, whose rows overlap. Under `SparseProducts`,
a matrix product uses only a few of its input features, as if the weight's other columns were zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from monarch_slurm.models.hf_weights import restore_buffers

_FEATURES = 32
"""How many input features a product uses."""
_OWN_VALUES = 2**18
"""A weight of up to this many values is contiguous."""
_STRIDES = (1, 5, 17, 37, 67, 131)

_OPERANDS = {"addmm": 1, "baddbmm": 1} | dict.fromkeys(
    ("linear", "matmul", "__matmul__", "mm", "bmm", "_grouped_mm"), 0
)
"""For each product, by its name, which argument is the input. The weight follows it."""


class SparseProducts(TorchFunctionMode):
    """Makes the products with the weights that `fill` has made cheap."""

    def __init__(self) -> None:
        super().__init__()
        self._pools: dict[Tensor, Tensor] = {}
        """Each model's pool, with a copy of it."""

    @torch.no_grad()
    def fill(self, hf_model: Any) -> None:
        """Move a model from the meta device to the CPU. Equal models get equal weights.

        They are scaled so that each layer's result is about as large as its input.
        """
        generator = torch.Generator().manual_seed(0)
        size = 2 * _OWN_VALUES + max(_span(weight.shape) for weight in hf_model.parameters())
        pool: Tensor = torch.randn(size, generator=generator) / _FEATURES**0.5
        self._pools[pool] = pool.clone()

        def draw(shape: torch.Size) -> Tensor:
            start = 16 * int(torch.randint(_OWN_VALUES // 16, (), generator=generator))
            if shape.numel() > _OWN_VALUES:
                return pool.as_strided(shape, _STRIDES[: len(shape)], start)
            values = pool[start : start + shape.numel()].view(shape)
            return values if len(shape) > 1 else 1 + values  # as a norm's weight

        for module in hf_model.modules():
            for name, weight in [*module.named_parameters(recurse=False, remove_duplicate=False)]:
                is_float = weight.is_floating_point()
                values = draw(weight.shape) if is_float else torch.zeros_like(weight, device="cpu")
                setattr(module, name, nn.Parameter(values, requires_grad=False))
            for name, buffer in [*module.named_buffers(recurse=False, remove_duplicate=False)]:
                values = torch.full_like(buffer, buffer.is_floating_point(), device="cpu")
                setattr(module, name, values)
        restore_buffers(hf_model)

    def has_changed(self) -> bool:
        """Whether a model has written to one of its matrices."""
        return not all(pool.equal(copy) for pool, copy in self._pools.items())

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        at = _OPERANDS.get(name, len(args))
        if len(args) > at + 1 and self._is_weight(weight := args[at + 1]):
            width = args[at].shape[-1]
            step = max(width // _FEATURES, 1)
            used = slice(0, _FEATURES * step, step)
            weight = weight[..., used] if name == "linear" else weight[..., used, :]
            args = (
                *args[:at],
                args[at][..., used].contiguous(),
                weight.contiguous(),
                *args[at + 2 :],
            )
        return func(*args, **kwargs or {})

    def _is_weight(self, tensor: Tensor) -> bool:
        return tensor.dim() > 1 and any(
            tensor.untyped_storage().data_ptr() == pool.data_ptr() for pool in self._pools
        )


def _span(shape: torch.Size) -> int:
    return sum(size * stride for size, stride in zip(shape, _STRIDES, strict=False))
