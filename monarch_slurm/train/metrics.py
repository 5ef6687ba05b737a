"""A step's loss and metrics: from a task's answer, over the micro-batches, and over all ranks."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from monarch_slurm.errors import InputError
from monarch_slurm.parallel.grad_sync import Communicator

_BALLOT_SIZE = 63

Metrics = dict[str, Tensor]
"""By name, on the device."""


def weighted(result: object, samples: int, device: torch.device) -> Metrics:
    """A micro-batch's `weight`, and its means times that. With no samples, it is only padding."""
    named = result if isinstance(result, Mapping) else {"loss": result}
    if not isinstance(named.get("loss"), Tensor):
        raise InputError("run.task: loss() must return a tensor, or a dict with one as 'loss'.")
    means = {
        name: _number(name, value, device) for name, value in {"weight": samples, **named}.items()
    }
    weight = means.pop("weight").detach() * bool(samples)
    # A mean over nothing may well be NaN. This guards the figure; its gradient is for the task.
    return {name: mean.where(weight != 0, 0) * weight for name, mean in means.items()} | {
        "weight": weight
    }


def _number(name: str, value: object, device: torch.device) -> Tensor:
    if isinstance(value, int | float):
        value = torch.full((), value, device=device)
    if not isinstance(value, Tensor) or value.numel() != 1 or name == "grad_norm":
        raise InputError(
            f"run.task: loss() gave {name!r}, which is not a single number or is a name of "
            "ours. Return means over the micro-batch."
        )
    return value.reshape(()).to(device, torch.float32)


def no_figures(device: torch.device) -> Metrics:
    return dict.fromkeys(("weight", "loss"), torch.zeros((), device=device))


def add_to(sums: Metrics, terms: Metrics) -> None:
    for name, term in terms.items():
        sums[name] = sums[name] + term.detach() if name in sums else term.detach()


def agree_on(team: Communicator, sums: Metrics, **terms: Tensor) -> Metrics:
    """In one vote: the global means, and the sums of the weight and of `terms`."""
    names = ["weight", "loss", *sorted(sums.keys() - {"weight", "loss"})]
    own = torch.stack([sums[name] for name in names]) / team.layout.tensor
    if team.is_apart:  # a replica that is joining does not know the metrics
        if len(own) > _BALLOT_SIZE:
            raise InputError("run.task: with replicas apart, loss() may give up to 60 metrics.")
        own = torch.nn.functional.pad(own, (0, _BALLOT_SIZE - len(own)))
    *summed, figures = sum_together(team.vote, [*terms.values(), own])
    totals = dict(zip([*terms, *names], [*summed, *figures[: len(names)]], strict=True))
    weight = nonzero(totals["weight"])
    return totals | {name: totals[name] / weight for name in names[1:]}


def sum_together(add_up: Callable[[Tensor], Tensor], terms: Sequence[Tensor]) -> list[Tensor]:
    """The sum of each term over ranks, in one collective."""
    flat = add_up(torch.cat([term.flatten() for term in terms]))
    parts = flat.split([term.numel() for term in terms])
    return [part.view_as(term) for part, term in zip(parts, terms, strict=True)]


def nonzero(weight: Tensor) -> Tensor:
    """A batch may count for nothing."""
    return weight.where(weight != 0, 1)
