"""Keeps the weights of a 16-bit model in fp32, in which small updates are not rounded away."""

import torch
from torch import Tensor, nn

from monarch_slurm import compat

_16_BIT = (torch.bfloat16, torch.float16)


def has_16_bit_weights(model: nn.Module) -> bool:
    return any(weight.dtype in _16_BIT for weight in model.parameters())


def upcast_to_fp32(model: nn.Module, *, has_autocast: bool) -> None:
    """Call this after sharding, so that no rank holds the whole model in fp32.

    A frozen linear layer, as in a base model under LoRA, stays in bf16 if autocast would cast it
    to that anyway.
    """
    kept = {
        id(weight)
        for module in model.modules()
        if has_autocast and type(module) is nn.Linear
        for weight in module.parameters()
        if weight.dtype == torch.bfloat16 and not any(p.requires_grad for p in module.parameters())
    }

    def is_upcast(tensor: Tensor) -> bool:
        return tensor.dtype in _16_BIT and id(tensor) not in kept

    if any(map(is_upcast, [*model.parameters(), *model.buffers()])):
        compat.convert_tensors(
            model, lambda tensor: tensor.float() if is_upcast(tensor) else tensor
        )
