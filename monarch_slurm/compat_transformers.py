"""Every name of transformers that is private, or that differs among its supported releases.

This is to transformers what `compat.py` is to torch. transformers is imported inside the
functions, so that importing this module costs nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

# The structure of a model.


def block_class_names(hf_model: Any) -> set[str]:
    """The names of the module classes that transformers never splits between devices."""
    return {name for m in hf_model.modules() for name in getattr(m, "_no_split_modules", 0) or ()}


def reset_dynamic_rope(module: Any) -> None:
    """Undo the stretching that dynamic RoPE keeps from the longest row that it has seen."""
    for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
        setattr(module, name, module.original_max_seq_len)
    for name, original in list(module.named_buffers(recurse=False)):
        if name.endswith("original_inv_freq"):
            setattr(module, name.replace("original_", ""), original.clone())


def has_dynamic_rope(module: Any) -> bool:
    """Whether this is a rotary embedding whose frequencies depend on earlier inputs."""
    return "dynamic" in str(vars(module).get("rope_type")) and "original_max_seq_len" in vars(
        module
    )


# Mixtures of experts.


def register_experts_function(name: str, function: Callable[..., Tensor]) -> None:
    """Make `function` the forward pass of experts whose `experts_implementation` is `name`."""
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(name, function)


def is_experts(module: Any) -> bool:
    """Whether the module's forward pass is the function that `experts_implementation` names."""
    return hasattr(type(module), "_apply_gate") and "is_transposed" in vars(module)


def activate_experts(experts: Any, rows: Tensor) -> Tensor:
    """What the experts do between their two projections."""
    activated: Tensor = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
    return activated


def normalize_experts_output(experts: Any, rows: Tensor, owners: Tensor) -> Tensor:
    """Apply the norm that some experts have after their last projection."""
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, owners)
    return rows
