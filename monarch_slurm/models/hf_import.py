"""Maps a Hugging Face Llama's config.json and safetensors files to our model, without torch."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from monarch_slurm.data.hub import fetch, import_optional
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.keys import set_by_user, unset_keys
from monarch_slurm.recipe.schema import ModelSection, Recipe

CONFIG_FILES = ("config.json", "generation_config.json")

_KEYS = {
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
_SCALING_KEYS = {
    "rope_factor": "factor",
    "rope_original_len": "original_max_position_embeddings",
    "rope_low_freq_factor": "low_freq_factor",
    "rope_high_freq_factor": "high_freq_factor",
}
_REQUIRED_VALUES = {"attention_bias": False, "mlp_bias": False, "hidden_act": "silu"}
_OFF_VALUES = {
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "transformers_weights": None,
}
"""Features that a config may leave out, set to null, or turn off with these values."""
_SHAPE_KEYS = ("dim", "layers", "heads", "kv_heads", "head_dim", "ffn_dim", "vocab_size")
_HF_DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "quantization_config": None,
}


def with_imported_model(recipe: Recipe, resumed: ModelSection | None = None) -> Recipe:
    """Give the recipe the architecture of `model.init_from`, and the user's changes to it.

    A resumed run passes its stored model as `resumed`, so that nothing is fetched.
    """
    source = recipe.model.init_from
    if not source:
        return recipe
    theirs = resumed or _published_model(source)
    given = {k: v for k, v in set_by_user(recipe, "model").items() if v is not None}
    own = vars(theirs) | {"kv_heads": theirs.kv_heads or theirs.heads}
    if theirs.heads > 0:  # `check_model` refuses other values later
        own["head_dim"] = theirs.head_width
    fixed = _SHAPE_KEYS if theirs.tie_embeddings else (*_SHAPE_KEYS, "tie_embeddings")
    if misfits := [name for name in fixed if given.get(name, own[name]) != own[name]]:
        listed = "; ".join(f"model.{n} is {given[n]}, but it has {own[n]}" for n in misfits)
        raise InputError(
            f"model.init_from: the weights of {source} do not fit the recipe: {listed}. Take "
            "those keys out of the recipe and its bases, or give them the model's values."
        )
    given |= {"init_from": source, "seq_len": recipe.model.seq_len}
    return with_derived_model(recipe, replace(theirs, **given))


def with_derived_model(recipe: Recipe, model: ModelSection) -> Recipe:
    """Replace the recipe's model. The keys that the user had left unset still count as unset."""
    unset = unset_keys(recipe)
    values = {f"model.{name}": value for name, value in vars(model).items()}
    unset |= {name: value for name, value in values.items() if name in unset}
    return replace(recipe, model=model, unset_keys=unset)


def _published_model(source: str) -> ModelSection:
    config = read_object(fetch("model.init_from", source, CONFIG_FILES) / "config.json")
    try:
        keys = _architecture(_HF_DEFAULTS | config, source)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"lacks {error}" if isinstance(error, KeyError) else f"has a bad value: {error}"
        raise InputError(f"model.init_from: the config.json of {source} {problem}.") from None
    return ModelSection(**keys)


def read_object(path: Path) -> dict[str, Any]:
    """Read one of a model's JSON files, or raise InputError."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"model.init_from: cannot read {path}: {error.strerror}. It takes a folder as "
            "`save_pretrained` or `monarch-slurm checkpoint export` writes it."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"model.init_from: {path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"model.init_from: {path} does not hold a JSON object.")
    return content


def _architecture(config: dict[str, Any], source: str) -> dict[str, Any]:
    names = config.get("architectures") or []
    if config.get("model_type") != "llama" or names not in ([], ["LlamaForCausalLM"]):
        raise InputError(
            f"model.init_from: {source} is a {', '.join(names) or config.get('model_type')}, and "
            "only LlamaForCausalLM is supported. Train other architectures as a run.task."
        )
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    unsupported = [f"{k}={config[k]}" for k, v in _REQUIRED_VALUES.items() if config.get(k, v) != v]
    fields = config | rope
    unsupported += [
        f"{k}={fields[k]}" for k, off in _OFF_VALUES.items() if fields.get(k) not in (None, off)
    ]
    if scaling not in ("default", "llama3"):
        unsupported.append(f"{scaling} RoPE scaling")
    if config["quantization_config"]:
        unsupported.append("quantized weights")
    if unsupported:
        raise InputError(
            f"model.init_from: {source} has {' and '.join(unsupported)}, which the built-in "
            "Llama lacks. Train it as a run.task."
        )
    keys = {ours: config[theirs] for ours, theirs in _KEYS.items()}
    keys["rope_theta"] = rope.get("rope_theta", config["rope_theta"])
    if scaling == "llama3":
        # As in transformers 5, this length may also stand among the config's own fields.
        length = "original_max_position_embeddings"
        longest = config.get("max_position_embeddings", 2048)
        rope = rope | {length: config.get(length, rope.get(length, longest))}
        keys |= {ours: rope[theirs] for ours, theirs in _SCALING_KEYS.items()}
    for name, value in keys.items():
        if not isinstance(value, int | float) and not (value is None and "head" in name):
            raise ValueError(f"{value!r} for model.{name}")
    return keys


def hf_config(model: ModelSection) -> dict[str, Any]:
    """The model as config.json fields, with RoPE's older keys, which transformers 4 and 5 read."""
    config = {theirs: getattr(model, ours) for ours, theirs in _KEYS.items()} | _REQUIRED_VALUES
    scaling = {theirs: getattr(model, ours) for ours, theirs in _SCALING_KEYS.items()}
    is_scaled = model.rope_factor != 1
    longest = max(model.seq_len, model.rope_original_len + 1) if is_scaled else model.seq_len
    return config | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": longest,
        "rope_theta": model.rope_theta,
        "rope_scaling": {"rope_type": "llama3", **scaling} if is_scaled else None,
    }


SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_ADAPTER_FILE = "adapter_config.json"
WEIGHT_FILES = ("model*.safetensors", INDEX_FILE, _ADAPTER_FILE)
_FLOATS = ("F64", "F32", "F16", "BF16")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_BLOCK_BYTES = 2**24


def hf_key(ours: str) -> str:
    """The name that Hugging Face's Llama has for one of our parameters."""
    return ours if ours.startswith("lm_head.") else f"model.{ours}"


class SavedTensor(NamedTuple):
    """A tensor in a safetensors file."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def with_checked_weights(recipe: Recipe, folder: Path) -> Recipe:
    """Raise InputError unless the files hold the model, and nothing else.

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
    """Find where each of our parameters is saved, reading only the files' headers."""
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
        more = f" and {len(left) - 3} more" if len(left) > 3 else ""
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
                for name in file.keys():  # noqa: SIM118 - it is not a dict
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
    """Hash the tensor's bytes in its file, since safetensors cannot read bf16 without torch."""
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
