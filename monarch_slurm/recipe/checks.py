"""The checks on a recipe's values that need neither the file system nor Slurm."""

import math
import operator
import os
import re
from typing import Any

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.course import batch_sizes
from monarch_slurm.recipe.keys import KEYS, PHASE_KEYS, Key
from monarch_slurm.recipe.layout import uneven_parts
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.recipe.timelimit import parse_time_limit

_COMPARISONS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "below": operator.lt,
}
MAX_INTEGER = 2**64
MAX_PARAMETERS = 10**13
MAX_TOKENS_PER_STEP = 2**36
MAX_GPUS_PER_NODE = 256


def check_recipe(recipe: Recipe) -> None:
    for key in KEYS.values():
        _check_value(key, key.of(recipe))
    _check_phases(recipe)
    if not (recipe.model.init_from or recipe.run.task):
        _check_shapes(recipe)
    _check_code(recipe)
    _check_folders(recipe)
    if not recipe.run.name.strip():
        raise InputError("run.name is empty. Give the run a name, or leave the key out.")
    if recipe.slurm.time is not None:
        parse_time_limit(recipe.slurm.time)
    gpus = recipe.slurm.gpus_per_node
    if gpus is not None and not re.fullmatch(r"([\w.-]+:)?[0-9]+", gpus):
        raise InputError(f"slurm.gpus_per_node is {gpus!r}. Write a count or type:count, as in 8.")
    if gpus is not None and float(gpus.rpartition(":")[2]) > MAX_GPUS_PER_NODE:
        raise InputError(f"slurm.gpus_per_node must be at most {MAX_GPUS_PER_NODE}, not {gpus}.")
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
    if isinstance(value, int) and value > MAX_INTEGER:
        raise InputError(f"{key.name} must be at most {MAX_INTEGER}, not {value}.")


def _check_code(recipe: Recipe) -> None:
    run = recipe.run
    chosen = list(run.own_code)
    if chosen[1:]:
        raise InputError(f"{chosen[0]} and {chosen[1]} are both set. Set one of them to null.")
    if run.args and not run.has_guest:
        hint = " A task's options are set as task.NAME." if run.task else ""
        raise InputError(
            f"run.args is for a run.script or a run.program, and neither is set.{hint}"
        )
    if recipe.task and not run.task:
        raise InputError(f"task.{next(iter(recipe.task))} is for a run.task, and none is set.")
    if recipe.cluster.min_nodes and run.has_guest:
        raise InputError("cluster.min_nodes is for the built-in trainer only. Set it to auto.")
    if recipe.recovery.scope == "replica" and run.has_guest:
        raise InputError("recovery.scope=replica is for the built-in trainer only. Set it to auto.")
    if recipe.recovery.scope == "replica" and not recipe.recovery.max_restarts:
        raise InputError("recovery.scope=replica needs recovery.max_restarts above 0. Raise that.")
    if run.task and ((recipe.parallel.tensor or 1) > 1 or recipe.model.init_from):
        key = "model.init_from" if recipe.model.init_from else "parallel.tensor"
        raise InputError(f"{key} is for the built-in language model only. Set it to null.")


def _check_phases(recipe: Recipe) -> None:
    for step, phase in recipe.phases.items():
        for name, key in PHASE_KEYS.items():
            _check_value(Key(f"phases.{step}.{name}", key.field), getattr(phase, name))
        if recipe.run.has_guest:
            raise InputError(
                f"phases.{step} is for the built-in trainer: a run.script or a run.program "
                "chooses its own samples. Set phases=null."
            )
        if recipe.run.task and phase.mixture:
            raise InputError(
                f"phases.{step}.mixture is for the language model: a run.task has its own "
                "dataset. Set it to null."
            )


def _check_folders(recipe: Recipe) -> None:
    run, cluster = recipe.run, recipe.cluster
    own = os.path.abspath(os.path.expanduser(run.dir or ""))
    if own in (os.path.abspath(os.path.expanduser(other)) for other in run.after):
        raise InputError("run.after names the run's own directory, so it would never start.")
    if not cluster.sysfs:
        raise InputError("cluster.sysfs is empty. Leave it out, or name a folder such as /sys.")


def check_model(recipe: Recipe) -> None:
    """An imported model is checked once its config is known."""
    for key in KEYS.values():
        if key.name.startswith("model."):
            _check_value(key, key.of(recipe))
    _check_shapes(recipe)


def _check_shapes(recipe: Recipe) -> None:
    model, tensor = recipe.model, recipe.parallel.tensor or 1
    if uneven := uneven_parts(recipe, tensor):
        raise InputError(f"parallel.tensor ({tensor}) must divide {', '.join(uneven)}. Change it.")
    if model.rope_low_freq_factor >= model.rope_high_freq_factor:
        raise InputError("model.rope_low_freq_factor must be below model.rope_high_freq_factor.")
    if model.head_dim and model.head_dim % 2:
        raise InputError(f"model.head_dim ({model.head_dim}) must be even, for rotary embeddings.")
    if not model.head_dim and model.dim % (2 * model.heads):
        raise InputError(
            f"model.dim ({model.dim}) must be a multiple of twice model.heads ({model.heads}), "
            "because rotary embeddings need heads of even width."
        )
    if model.kv_heads and model.heads % model.kv_heads:
        raise InputError(
            f"model.kv_heads ({model.kv_heads}) must divide model.heads ({model.heads})."
        )
    _check_totals(recipe)


def _check_totals(recipe: Recipe) -> None:
    """Sizes that are each within their limits can still multiply to something absurd."""
    model = recipe.model
    block = model.dim * (2 * sum(model.attention_widths) + 3 * model.ffn_width)
    if (parameters := model.layers * block + model.vocabulary * model.dim) > MAX_PARAMETERS:
        raise InputError(
            f"The model would have {parameters:.1e} parameters, and the limit is "
            f"{MAX_PARAMETERS:.0e}. Lower model.layers, model.dim, model.head_dim or model.ffn_dim."
        )
    for name, size in batch_sizes(recipe).items():
        if size * model.seq_len > MAX_TOKENS_PER_STEP:
            raise InputError(
                f"A step would have {size * model.seq_len:,} tokens, and the limit is "
                f"{MAX_TOKENS_PER_STEP:,}. Lower {name}, which counts samples, or model.seq_len."
            )
