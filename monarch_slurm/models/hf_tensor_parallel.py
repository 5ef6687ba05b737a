"""Turns the tensor-parallel plan of a transformers model into one for torch's `parallelize_module`.

Only the linear layers of the blocks and an untied output layer are split. Embeddings and fused
experts stay whole in a tensor-parallel group, and FSDP shards them.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
)

from monarch_slurm.compat_transformers import base_name
from monarch_slurm.errors import InputError
from monarch_slurm.models.hf_experts import experts_of

_GATHERED = partial(ColwiseParallel, output_layouts=Replicate())
_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": _GATHERED,
    "colwise_rep": _GATHERED,
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
    # A norm of each head sees other heads on each rank, so its gradients must be summed. That
    # happens if the ranks' inputs are declared to be parts of one batch.
    "replicated_with_grad_allreduce": partial(
        SequenceParallel, sequence_dim=0, use_local_output=True
    ),
}


def planned_styles(hf_model: Any) -> dict[str, str]:
    """By module name, transformers' name for how the model's own plan splits that module."""
    plan, head = hf_model.tp_plan or {}, hf_model.get_output_embeddings()
    experts = tuple(f"{base_name(name)}." for name in experts_of(hf_model))
    return {
        name: style
        for name, module in hf_model.named_modules()
        if (style := plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name)))
        and not (module is head or isinstance(module, nn.Embedding))
        and not f"{name}.".startswith(experts)
        and style != "ep_router"
    }


def tensor_parallel_plan(hf_model: Any) -> dict[str, ParallelStyle]:
    """The plan, by the names of `hf_model`'s modules."""
    plan = {name: _STYLES[style]() for name, style in planned_styles(hf_model).items()}
    head = hf_model.get_output_embeddings()
    if type(head) is nn.Linear and head.bias is None:
        uses = sum(p is head.weight for _, p in hf_model.named_parameters(remove_duplicate=False))
        if uses == 1:
            plan |= {name: _GATHERED() for name, m in hf_model.named_modules() if m is head}
    return plan


def check_tensor_parallel(hf_model: Any, size: int) -> None:
    """Raise InputError unless the model has a plan that we can apply to `size` ranks."""
    config, styles = hf_model.config.get_text_config(), planned_styles(hf_model)
    name, fix = hf_model.config.model_type, "Set parallel.tensor=1, and FSDP shards the model."
    if not styles:
        raise InputError(f"parallel.tensor: transformers has no plan to split {name}. {fix}")
    sizes = {}
    if "colwise" in styles.values():
        sizes = {f: getattr(config, f, 0) for f in ("num_attention_heads", "num_key_value_heads")}
    for path, style in styles.items():
        module, is_split = hf_model.get_submodule(path), "wise" in style
        if style not in _STYLES or (is_split and type(module) is not nn.Linear):
            raise InputError(
                f"parallel.tensor: the plan of {name} splits {path} as {style!r}, which is not "
                f"supported. {fix}"
            )
        if is_split:
            sizes[f"the width of {path}"] = module.weight.shape[style.startswith("rowwise")]
    for what, count in sizes.items():
        if isinstance(count, int) and count % size:
            raise InputError(
                f"parallel.tensor ({size}) must divide {what} ({count}) of {name}. Change it."
            )
