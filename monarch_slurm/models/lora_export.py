"""Exports a LoRA run: its adapters merged into its base, or the adapters alone in peft's format."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from monarch_slurm.checkpoint import storage
from monarch_slurm.data.hub import import_optional
from monarch_slurm.errors import CheckpointError
from monarch_slurm.models.causal_lm import model_spec
from monarch_slurm.models.hf_config import import_transformers
from monarch_slurm.models.hf_files import read_object
from monarch_slurm.models.hf_weights import (
    PretrainedWeights,
    load_weights,
    multimodal_model,
    names_in,
)
from monarch_slurm.models.lora import ADAPTER, adapted_layers, base_tensors, import_peft
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.run.frozen_base import FrozenBase


def load_adapters(recipe: Recipe, checkpoint: Path) -> Any:
    """Build the run's model with the checkpoint's adapters and buffers. Its base stays on meta."""
    with torch.device("meta"):
        model: Any = model_spec(recipe.model.name).build(recipe)
    saved = {
        name: torch.empty_like(tensor, device="cpu")
        for name, tensor in model.state_dict(keep_vars=True).items()
        if tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter)
    }
    state = {("model", name): tensor for name, tensor in saved.items()}
    shapes = {k: s for k, s in storage.saved_shapes(checkpoint).items() if k.startswith("model.")}
    if problem := storage.find_mismatch(dict(state.items()), shapes):
        raise CheckpointError(
            f"{checkpoint} does not fit the model: {problem}. Export it with the releases of "
            "transformers and peft that trained it."
        )
    storage.load(dict(state.items()), checkpoint)
    model.load_state_dict(saved, strict=False, assign=True)
    return model.hf_model


def merged_tensors(
    hf_model: Any, base: FrozenBase, dtype: torch.dtype
) -> Iterator[tuple[str, Tensor]]:
    """Yield the base's tensors one by one. Each has its adapter added in fp32, as peft does it."""
    stamps, folder = base.stamps(), Path(base.folder)
    weights, layers = PretrainedWeights(hf_model, folder), adapted_layers(hf_model)
    for name, placeholder in base_tensors(hf_model).items():
        if not placeholder.is_meta:  # a buffer, which the checkpoint holds
            tensor = placeholder
        elif name in weights.left_out:
            load_weights(hf_model, folder, {name: (tensor := torch.empty(placeholder.shape))})
        else:
            tensor = weights.read(name)
        if name in layers:
            tensor = _merge(layers[name], name.rpartition(".")[2], tensor)
        yield name, tensor.to(dtype) if tensor.is_floating_point() else tensor
    base.require_unchanged_since(stamps)


@torch.no_grad()
def _merge(layer: Any, leaf: str, tensor: Tensor) -> Tensor:
    """Lend the layer its weight for as long as peft needs to merge the adapter into it."""
    owner = layer.get_base_layer()
    placeholder = getattr(owner, leaf)
    weight = torch.nn.Parameter(tensor.to(torch.float32, copy=True), requires_grad=False)
    setattr(owner, leaf, weight)
    layer.merge()
    setattr(owner, leaf, placeholder)
    return weight.detach()


def write_adapter(
    hf_model: Any, base: FrozenBase, imported_config: Path, folder: Path, dtype: torch.dtype
) -> None:
    """Write peft's two files. This reads nothing of the base but the run's copy of its config."""
    peft = import_peft()
    ours, theirs = _prefixes(hf_model, imported_config)
    config = copy.deepcopy(hf_model.peft_config[ADAPTER])
    # peft has shortened the names, and on loading would take some short ones for fused experts.
    config.target_modules, parameters = [], []
    for name, layer in adapted_layers(hf_model).items():
        path = theirs + name.removeprefix(ours)
        if hasattr(layer, "parameter_name"):
            parameters.append(path)
        else:
            config.target_modules.append(path.removesuffix(".weight"))
    config.target_parameters, config.inference_mode = parameters or None, True
    config.base_model_name_or_path, config.revision = base.on_hub or (base.folder, None)
    config.save_pretrained(folder)
    state = peft.get_peft_model_state_dict(hf_model, save_embedding_layers=False)
    tensors = {
        f"base_model.model.{theirs}{name.removeprefix(ours)}": tensor.to(dtype)
        for name, tensor in state.items()
    }
    content = import_optional("safetensors.torch", "LoRA").save(tensors, {"format": "pt"})
    (folder / peft.utils.SAFETENSORS_WEIGHTS_NAME).write_bytes(content)


def _prefixes(hf_model: Any, imported_config: Path) -> tuple[str, str]:
    """How the names of the decoder's weights begin here, and in the base as users will load it.

    They differ if the base is multimodal, because only its language model was trained.
    """
    transformers = import_transformers()
    model_type = read_object(imported_config / "config.json").get("model_type")
    if model_type == hf_model.config.model_type:
        return "", ""
    loaded = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(
        transformers.CONFIG_MAPPING[model_type], None
    )
    if loaded is type(hf_model):
        return "", ""
    with torch.device("meta"):
        whole = multimodal_model(imported_config)
    ours = f"{hf_model.base_model_prefix}."
    name, theirs = next(p for p in names_in(whole, hf_model)[0].items() if p[0].startswith(ours))
    return ours, theirs.removesuffix(name.removeprefix(ours))
