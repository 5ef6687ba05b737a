"""What the built-in trainer needs to know about a family of language models."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle

from monarch_slurm.recipe.schema import ModelSection, Recipe


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """One family of causal language models. `causal_lm.model_spec` finds it by `model.name`."""

    build: Callable[[Recipe], nn.Module]
    """Make the model, on the meta device. Its `forward` takes what `Llama.forward` takes."""
    blocks: Callable[[Any], Sequence[nn.Module]]
    """The model's modules that are recomputed, compiled and sharded one by one."""
    loss: Callable[[Any, dict[str, Any]], tuple[Tensor, dict[str, Tensor]]]
    """A micro-batch's summed loss, and any other metrics as means."""
    tensor_parallel_plan: Callable[[Any], dict[str, ParallelStyle]]
    initialize: Callable[[Any, int], None]
    """Give the sharded model its first weights, from a seed."""
    load_pretrained: Callable[[Any, Path], None]
    """Give the sharded model the weights in a Hugging Face folder."""
    restore_constants: Callable[[Any], None] = lambda model: None
    """Compute the tensors that neither a checkpoint nor a folder of weights holds."""
    hf_key: Callable[[str], str]
    """A parameter's name in an exported model."""
    hf_config: Callable[[ModelSection], dict[str, Any]]
    """The architecture's fields in an exported config.json."""
    flops_per_token: Callable[[Any], int]
    """The FLOPs of the model's forward and backward passes, for each token."""
    uses_all_parameters: bool
    """True if every pass is known to give every trainable parameter a gradient."""
