"""Applies the `optimizer` keys that the user has set to a task's own optimizer, or refuses them."""

import copy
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


def apply_optimizer_keys(
    task: Task, model: nn.Module, optimizer: torch.optim.Optimizer
) -> set[str]:
    """Returns the names of the groups' settings that the recipe decides."""
    given = {k: v for k, v in set_by_user(task.recipe, "optimizer").items() if k in _SETTINGS}
    derived = {key: _derived_from(key, task, model, optimizer) for key in given}
    decided: set[str] = set()
    for key, value in given.items():
        if not derived[key]:
            _apply(key, value, optimizer)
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


def _apply(key: str, value: float, optimizer: torch.optim.Optimizer) -> None:
    name, kind = _SETTINGS[key], type(optimizer).__name__
    fix = f"Use self.recipe.optimizer.{key} in optimizer(), or take the key out of the recipe."
    held = [(g, own) for g in optimizer.param_groups if (own := _value_in(g, key)) is not None]
    if not held:
        raise InputError(f"optimizer.{key} is set, but the task's {kind} has no such number. {fix}")
    if key in ("lr", "weight_decay"):  # a group at 0, such as the biases, is meant to be exempt
        held = [(group, own) for group, own in held if own] or held
    if len(values := sorted({own for _, own in held})) > 1:
        raise InputError(
            f"optimizer.{key} is set, but the groups of the task's {kind} have several values of "
            f"their own: {', '.join(map(str, values))}. {fix}"
        )
    for group, _ in held:
        if name == "betas":
            place = int(key == "beta2")
            group[name] = (*group[name][:place], value, *group[name][place + 1 :])
        else:
            group[name] = value


def _value_in(group: dict[str, Any], key: str) -> float | None:
    value = group.get(name := _SETTINGS[key])
    if name == "betas":
        value = dict(zip(("beta1", "beta2"), value or (), strict=False)).get(key)
    return float(value) if isinstance(value, int | float | Tensor) else None
