"""The checks on a recipe's values that need neither the file system nor Slurm."""

import math
import operator
import re
from typing import Any

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.keys import KEYS, Key
from monarch_slurm.recipe.schema import ModelSection, Recipe
from monarch_slurm.recipe.timelimit import parse_time_limit

_COMPARISONS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "below": operator.lt,
}


def check_recipe(recipe: Recipe) -> None:
    for key in KEYS.values():
        _check_value(key, key.of(recipe))
    _check_model(recipe.model)
    if not recipe.run.name.strip():
        raise InputError("run.name is empty. Give the run a name, or leave the key out.")
    if recipe.run.script and recipe.run.program:
        raise InputError("run.script and run.program are both set. Set one of them to null.")
    if recipe.run.args and not recipe.run.has_guest:
        raise InputError("run.args is for a run.script or a run.program, and neither is set.")
    if recipe.cluster.min_nodes and recipe.run.has_guest:
        raise InputError("cluster.min_nodes is for the built-in trainer only. Set it to auto.")
    if recipe.slurm.time is not None:
        parse_time_limit(recipe.slurm.time)
    gpus = recipe.slurm.gpus_per_node
    if gpus is not None and not re.fullmatch(r"([\w.-]+:)?[0-9]+", gpus):
        raise InputError(f"slurm.gpus_per_node is {gpus!r}. Write a count or type:count, as in 8.")
    for name, value in recipe.slurm.extra.items():
        if not re.fullmatch(r"(--)?[a-z][a-z0-9_-]+", name):
            raise InputError(f"slurm.extra.{name}: use sbatch's long option name, such as mem.")
        if isinstance(value, list | dict):
            raise InputError(f"slurm.extra.{name} takes a single value.")
    for name, value in recipe.env.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in str(value):
            raise InputError(f"env.{name} cannot be an environment variable. Check name and value.")


def _check_value(key: Key, value: Any) -> None:
    if value is None:
        return
    if key.choices and value not in key.choices:
        raise InputError(f"{key.name} is {value!r}. Choose one of: {', '.join(key.choices)}.")
    if any("\0" in item for item in (value if isinstance(value, list) else [str(value)])):
        raise InputError(f"{key.name} holds a NUL character. Remove it.")
    if isinstance(value, float) and not math.isfinite(value):
        raise InputError(f"{key.name} must be a finite number, not {value}.")
    if not all(_COMPARISONS[word](value, bound) for word, bound in key.limits.items()):
        wanted = " and ".join(f"{word} {bound}" for word, bound in key.limits.items())
        raise InputError(f"{key.name} must be {wanted}, not {value}.")


def _check_model(model: ModelSection) -> None:
    if model.dim % (2 * model.heads):
        raise InputError(
            f"model.dim ({model.dim}) must be a multiple of twice model.heads ({model.heads}), "
            "because rotary embeddings need heads of even width."
        )
    if model.kv_heads and model.heads % model.kv_heads:
        raise InputError(
            f"model.kv_heads ({model.kv_heads}) must divide model.heads ({model.heads})."
        )
