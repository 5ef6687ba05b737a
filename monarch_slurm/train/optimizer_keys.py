"""Refuses an `optimizer` key that the user has set and a task's own optimizer does not follow."""

import copy
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.keys import set_by_user
from monarch_slurm.train.task import Task

_SETTINGS = {
    "lr": "lr",
    "weight_decay": "weight_decay",
    "eps": "eps",
    "beta1": "betas",
    "beta2": "betas",
}
"""By recipe key, the setting of a parameter group that it stands for."""


def check_optimizer_keys(
    task: Task, model: nn.Module, optimizer: torch.optim.Optimizer
) -> set[str]:
    """Returns the names of the groups' settings that the recipe decides."""
    given = {k: v for k, v in set_by_user(task.recipe, "optimizer").items() if k in _SETTINGS}
    derived = {key: _derived_from(key, task, model, optimizer) for key in given}
    decided: set[str] = set()
    for key, value in given.items():
        if not derived[key]:
            _require_value(key, value, optimizer)
        decided |= derived[key] or {_SETTINGS[key]}
    return decided


def _derived_from(
    key: str, task: Task, model: nn.Module, optimizer: torch.optim.Optimizer
) -> set[str]:
    """The settings that the task computes from this key: those that another value changes."""
    section, other = task.recipe.optimizer, copy.copy(task)
    change: dict[str, Any] = {key: getattr(section, key) / 2 or 0.5}
    section = replace(section, **change)
    vars(other)["recipe"] = replace(task.recipe, optimizer=section)
    before, after = _numbers(optimizer), _numbers(other.optimizer(model))
    return {name for (number, name), value in before.items() if after.get((number, name)) != value}


def _numbers(optimizer: torch.optim.Optimizer | None) -> dict[tuple[int, str], Any]:
    return {
        (number, name): value.tolist() if isinstance(value, Tensor) else value
        for number, group in enumerate(optimizer.param_groups if optimizer else ())
        for name, value in group.items()
        if isinstance(value, int | float | tuple | Tensor)
    }


def _require_value(key: str, value: float, optimizer: torch.optim.Optimizer) -> None:
    """Overwriting the task's value would be wrong if the task had scaled it, or was given it."""
    kind = type(optimizer).__name__
    fix = f"Use self.recipe.optimizer.{key} in optimizer(), or take the key out of the recipe."
    values = {own for g in optimizer.param_groups if (own := _value_in(g, key)) is not None}
    if not values:
        raise InputError(f"optimizer.{key} is set, but the task's {kind} has no such number. {fix}")
    # A group at 0, such as the biases with weight decay, is meant to be exempt.
    values = values - {0} or values
    if not all(math.isclose(own, value, rel_tol=1e-6) for own in values):
        raise InputError(
            f"optimizer.{key} is set to {value}, but the task's optimizer() does not read it, and "
            f"gives its {kind} {', '.join(map(str, sorted(values)))}. {fix}"
        )


def _value_in(group: dict[str, Any], key: str) -> float | None:
    value = group.get(name := _SETTINGS[key])
    if name == "betas":
        value = dict(zip(("beta1", "beta2"), value or (), strict=False)).get(key)
    return float(value) if isinstance(value, int | float | Tensor) else None
