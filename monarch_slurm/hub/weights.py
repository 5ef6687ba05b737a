"""Finds the safetensors files of a Hugging Face model, and checks that they hold the model."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from monarch_slurm.errors import InputError
from monarch_slurm.hub.config import read_object, with_derived_model
from monarch_slurm.hub.fetching import import_optional
from monarch_slurm.recipe.keys import set_by_user
from monarch_slurm.recipe.schema import ModelSection, Recipe

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_ADAPTER_FILE = "adapter_config.json"
WEIGHT_FILES = ("model*.safetensors", INDEX_FILE, _ADAPTER_FILE)
_FLOATS = ("F64", "F32", "F16", "BF16")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_BLOCK_BYTES = 2**24


def hf_key(ours: str) -> str:
    return ours if ours.startswith("lm_head.") else f"model.{ours}"


class SavedTensor(NamedTuple):
    """A tensor in a safetensors file."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def with_checked_weights(recipe: Recipe, folder: Path) -> Recipe:
    """Raises InputError unless the files hold the model, and nothing else.

    As in transformers, a model whose config ties its embeddings is untied if its files have an
    output layer with other values.
    """
    if (folder / _ADAPTER_FILE).exists():
        raise InputError(
            f"model.init_from: {folder} has an {_ADAPTER_FILE}, and the adapter would be left "
            "out. Merge it with peft's `merge_and_unload`, and save the result in a new folder."
        )
    locate_weights(folder, recipe.model)
    found = _saved_tensors(folder)
    has_both = recipe.model.tie_embeddings and {_EMBEDDING, _HEAD} <= found.keys()
    if has_both and _digest(found[_EMBEDDING]) != _digest(found[_HEAD]):
        if "tie_embeddings" in set_by_user(recipe, "model"):
            raise InputError(
                f"model.tie_embeddings is true, but {folder} has an {_HEAD} of its own, which "
                "would be lost. Take the key out of the recipe."
            )
        recipe = with_derived_model(recipe, replace(recipe.model, tie_embeddings=False))
        locate_weights(folder, recipe.model)
    return recipe


def locate_weights(folder: Path, model: ModelSection) -> dict[str, SavedTensor]:
    """Where each of our parameters is saved. Reads only the headers."""
    found = _saved_tensors(folder)
    either = found.get(_EMBEDDING) or found.get(_HEAD)
    if either and read_object(folder / "config.json").get("tie_word_embeddings"):
        found = {_EMBEDDING: either, _HEAD: either} | found
    located = {}
    for ours, shape in _shapes(model).items():
        saved = found.pop(name := hf_key(ours), None)
        if not saved or saved.shape != shape or saved.dtype not in _FLOATS:
            has = f"has it as {saved.dtype} {list(saved.shape)}" if saved else "lacks it"
            raise InputError(
                f"model.init_from: config.json implies a floating-point {name} of shape "
                f"{list(shape)}, but {saved.path if saved else folder} {has}. Check that the "
                "files belong together."
            )
        located[ours] = saved
    # Old files hold RoPE's frequencies, which transformers too computes anew.
    if left := sorted(n for n in found if n != _HEAD and not n.endswith("rotary_emb.inv_freq")):
        more = f" and {len(left) - 3} more" * (len(left) > 3)
        raise InputError(
            f"model.init_from: {folder} has {', '.join(left[:3])}{more}, for which the Llama of "
            "its config.json has no place. Correct the config, save the model without those "
            "tensors, or train it as a run.task."
        )
    return located


def _saved_tensors(folder: Path) -> dict[str, SavedTensor]:
    safetensors = import_optional("safetensors", "model.init_from")
    found: dict[str, SavedTensor] = {}
    for path in _files(folder):
        try:
            with safetensors.safe_open(path, "np") as file:
                for name in file.keys():  # noqa: SIM118 - it is no dict
                    if name in found:
                        raise InputError(
                            f"model.init_from: {name} is both in {found[name].path} and in {path}. "
                            "Check that the files belong together."
                        )
                    part = file.get_slice(name)
                    found[name] = SavedTensor(path, name, tuple(part.get_shape()), part.get_dtype())
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(
                f"model.init_from: cannot read {path}: {error}. Download it again."
            ) from None
    return found


def _digest(saved: SavedTensor) -> bytes:
    """Of the tensor's bytes. Without torch, safetensors cannot read bf16."""
    digest = hashlib.sha256()
    with saved.path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, end = header[saved.name]["data_offsets"]
        file.seek(start, os.SEEK_CUR)
        for at in range(start, end, _BLOCK_BYTES):
            digest.update(file.read(min(_BLOCK_BYTES, end - at)))
    return digest.digest()


def _files(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        raise InputError(
            f"model.init_from: {folder} has no {SINGLE_FILE} and no {INDEX_FILE}. Convert other "
            "formats by loading them with transformers and calling `save_pretrained`."
        )
    names = read_object(folder / INDEX_FILE).get("weight_map")
    if not isinstance(names, dict):
        raise InputError(f"model.init_from: {folder / INDEX_FILE} has no weight_map.")
    return sorted({folder / str(name) for name in names.values()})


def _shapes(model: ModelSection) -> dict[str, tuple[int, ...]]:
    dim, ffn = model.dim, model.ffn_width
    queries, keys = model.attention_widths
    block = {
        "input_layernorm": (dim,),
        "self_attn.q_proj": (queries, dim),
        "self_attn.k_proj": (keys, dim),
        "self_attn.v_proj": (keys, dim),
        "self_attn.o_proj": (dim, queries),
        "post_attention_layernorm": (dim,),
        "mlp.gate_proj": (ffn, dim),
        "mlp.up_proj": (ffn, dim),
        "mlp.down_proj": (dim, ffn),
    }
    shapes = {"embed_tokens": (model.vocabulary, dim), "norm": (dim,)}
    shapes |= {f"layers.{n}.{name}": s for n in range(model.layers) for name, s in block.items()}
    if not model.tie_embeddings:
        shapes["lm_head"] = (model.vocabulary, dim)
    return {f"{name}.weight": shape for name, shape in shapes.items()}
