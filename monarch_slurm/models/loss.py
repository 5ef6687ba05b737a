"""Cross-entropy through the output layer, with only a few tokens' logits in memory at a time.

torch's `linear_cross_entropy` does the same, but not on a vocabulary split over a tensor group.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn import functional

IGNORED = -100


def summed_loss(hidden: Tensor, head: Tensor, targets: Tensor, chunk_tokens: int) -> Tensor:
    """The cross-entropy of `hidden @ head.T`, summed over the targets that are not IGNORED."""
    split = head if isinstance(head, DTensor) else None
    if isinstance(hidden, DTensor) and split is not None:
        hidden, head = hidden.full_tensor(grad_placements=[Partial()]), split.to_local()
    if torch.is_autocast_enabled(kind := hidden.device.type):
        hidden, head = (tensor.to(torch.get_autocast_dtype(kind)) for tensor in (hidden, head))
    loss: Tensor = _ChunkedLoss.apply(  # type: ignore[no-untyped-call]
        hidden.flatten(0, 1),
        head,
        targets.flatten(),
        chunk_tokens,
        None if split is None else split.detach(),
        torch.is_grad_enabled(),
    )
    return loss


def as_split_logits(logits: Tensor, head: DTensor) -> DTensor:
    """Wrap this rank's columns of the logits as a DTensor over the whole vocabulary."""
    shape = torch.Size([len(logits), len(head)])
    return DTensor.from_local(
        logits, head.device_mesh, [Shard(1)], shape=shape, stride=(len(head), 1)
    )


class _ChunkedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, so that no logits are kept or made twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        chunk_tokens: int,
        split: DTensor | None,
        is_training: bool,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        if is_training:
            hidden_grad = torch.empty_like(hidden)
            head_grad = torch.zeros_like(head, dtype=torch.float32)
            ctx.save_for_backward(hidden_grad, head_grad)
        for start in range(0, len(hidden), chunk_tokens):
            rows = slice(start, start + chunk_tokens)
            loss, gradient = _chunk(hidden[rows], head, targets[rows], split, is_training)
            total += loss
            if gradient is not None:
                hidden_grad[rows] = gradient @ head
                if head.dtype == torch.float32:
                    head_grad.addmm_(gradient.T, hidden[rows])
                else:
                    head_grad += gradient.T @ hidden[rows]
            del gradient
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        return hidden_grad * scale, head_grad.mul_(scale), None, None, None, None


def _chunk(
    hidden: Tensor, head: Tensor, targets: Tensor, split: DTensor | None, is_training: bool
) -> tuple[Tensor, Tensor | None]:
    """One chunk's loss, and its gradient with respect to the logits."""
    logits = (hidden @ head.T).float().requires_grad_(is_training)
    with torch.enable_grad(), contextlib.nullcontext() if split is None else loss_parallel():
        whole = logits if split is None else as_split_logits(logits, split)
        loss = functional.cross_entropy(whole, targets, ignore_index=IGNORED, reduction="sum")
        gradient = torch.autograd.grad(loss, logits)[0].to(head.dtype) if is_training else None
    return (loss.full_tensor() if isinstance(loss, DTensor) else loss).detach(), gradient
