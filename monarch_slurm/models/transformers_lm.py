"""Any causal language model of transformers, as a model of the built-in trainer."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from monarch_slurm import compat_transformers
from monarch_slurm.data.hub import import_optional
from monarch_slurm.models.attention import Documents
from monarch_slurm.models.spec import ModelSpec
from monarch_slurm.recipe.schema import ModelSection, Recipe


def build_hf_model(section: ModelSection) -> Any:
    """Build the `PreTrainedModel` of `section.hf_config` in fp32, on the meta device."""
    transformers = import_optional("transformers", "model.name=transformers")
    config = transformers.AutoConfig.for_model(**copy.deepcopy(section.hf_config))
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


class TransformersLM(nn.Module):
    """Holds a model of transformers as `hf_model`, and is called as our own `Llama` is."""

    def __init__(self, hf_model: Any, section: ModelSection) -> None:
        super().__init__()
        self.hf_model = hf_model
        self.section = section

    def blocks(self) -> list[nn.Module]:
        """The decoder layers."""
        return list(_outermost(self.hf_model, compat_transformers.block_class_names(self.hf_model)))

    def forward(
        self,
        tokens: Tensor,
        *,
        documents: Documents | None = None,
        targets: Tensor | None = None,
        position: int | None = None,
    ) -> Tensor:
        """Return the logits of all tokens, those at one `position`, or the loss over `targets`."""
        positions = None if documents is None else documents.positions
        logits: Tensor = self.hf_model(tokens, position_ids=positions, use_cache=False).logits
        if targets is None:
            return logits if position is None else logits[:, position]
        return functional.cross_entropy(
            logits.flatten(0, 1).float(), targets.flatten(), reduction="sum"
        )


def _outermost(module: nn.Module, class_names: set[str]) -> Iterator[nn.Module]:
    for child in module.children():
        if class_names & {kind.__name__ for kind in type(child).__mro__}:
            yield child
        else:
            yield from _outermost(child, class_names)


def build(recipe: Recipe) -> TransformersLM:
    """Build the recipe's model on the meta device."""
    return TransformersLM(build_hf_model(recipe.model), recipe.model)


def initialize(model: TransformersLM, seed: int) -> None:
    """Give the sharded model fresh weights."""
    raise NotImplementedError


def load_pretrained(model: TransformersLM, folder: Path) -> None:
    """Give the sharded model the weights in a Hugging Face folder."""
    raise NotImplementedError


TRANSFORMERS = ModelSpec(
    build=build,
    blocks=TransformersLM.blocks,
    tensor_parallel_plan=lambda model: {},
    initialize=initialize,
    load_pretrained=load_pretrained,
    hf_key=lambda name: name.removeprefix("hf_model."),
    hf_config=lambda section: dict(section.hf_config or {}),
    flops_per_token=lambda model: 6 * sum(p.numel() for p in model.parameters()),
)
