"""Resolves `model.init_from` or `model.config`, and maps a plain Llama to our own, without torch.

Every other model is left to `hf_architecture` and `hf_weights`, which import transformers.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from monarch_slurm.data.hub import fetch
from monarch_slurm.errors import InputError
from monarch_slurm.models.hf_architecture import FIELDS, SHAPE_KEYS, transformers_section
from monarch_slurm.models.hf_files import (
    ADAPTER_FILE,
    CONFIG_FILES,
    FLOATS,
    SavedTensor,
    digest_of,
    first_names,
    read_object,
    saved_tensors,
)
from monarch_slurm.recipe.keys import set_by_user, source_key, unset_keys
from monarch_slurm.recipe.schema import ModelSection, Recipe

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
_HF_DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}
_NEVER_INHERITED = ("init_from", "config", "overrides", "trust_remote_code", "seq_len")


def with_imported_model(recipe: Recipe, resumed: ModelSection | None = None) -> Recipe:
    """Give the recipe the architecture of its Hugging Face model, and the user's changes to it.

    This chooses `model.name`, and fetches no weights. A resumed run passes its stored model as
    `resumed`, so that nothing is fetched. A recipe that is resolved already comes back as it is.
    """
    model = recipe.model
    if not model.source or (model.hf_config and not resumed):
        return recipe
    given = {k: v for k, v in set_by_user(recipe, "model").items() if v is not None}
    given |= {name: getattr(model, name) for name in _NEVER_INHERITED}
    if resumed and (resumed.name == "transformers" or model.config):
        return with_derived_model(recipe, replace(resumed, **given))
    if resumed:
        return _with_llama(recipe, resumed, given)
    config = read_object(path := config_file(model), source_key(model))
    lacking = _beyond_our_llama(recipe, config)
    if given.get("name") == "llama" and lacking:
        raise InputError(
            f"model.name is llama, but {model.source} has {' and '.join(lacking)}, which the "
            "built-in Llama lacks. Set model.name=transformers."
        )
    if lacking or given.get("name") == "transformers":
        return with_derived_model(recipe, transformers_section(model, path, given))
    return _with_llama(recipe, _llama_section(model, config), given)


def config_file(model: ModelSection) -> Path:
    """The config.json of the recipe's Hugging Face model, which this downloads if need be."""
    assert model.source
    if model.config and os.path.isfile(path := os.path.expanduser(model.config)):
        return Path(os.path.abspath(path))
    return fetch(source_key(model), model.source, CONFIG_FILES) / "config.json"


def has_tokenizer(source: str) -> bool:
    """True if the hub name or the folder that `model.config` names has a tokenizer's files."""
    names = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
    folder = fetch("model.config", source, (*names, *CONFIG_FILES))
    return any((folder / name).exists() for name in names)


def _with_llama(recipe: Recipe, theirs: ModelSection, given: dict[str, Any]) -> Recipe:
    if not (source := recipe.model.init_from):
        return with_derived_model(recipe, replace(theirs, **given))
    own = vars(theirs) | {"kv_heads": theirs.kv_heads or theirs.heads}
    if theirs.heads > 0:  # `check_model` refuses other values later
        own["head_dim"] = theirs.head_width
    fixed = SHAPE_KEYS if theirs.tie_embeddings else (*SHAPE_KEYS, "tie_embeddings")
    if misfits := [name for name in fixed if given.get(name, own[name]) != own[name]]:
        listed = "; ".join(f"model.{n} is {given[n]}, but it has {own[n]}" for n in misfits)
        raise InputError(
            f"model.init_from: the weights of {source} do not fit the recipe: {listed}. Take "
            "those keys out of the recipe and its bases, or give them the model's values."
        )
    return with_derived_model(recipe, replace(theirs, **given))


def with_derived_model(recipe: Recipe, model: ModelSection) -> Recipe:
    """Replace the recipe's model. The keys that the user had left unset still count as unset."""
    unset = unset_keys(recipe)
    values = {f"model.{name}": value for name, value in vars(model).items()}
    unset |= {name: value for name, value in values.items() if name in unset}
    return replace(recipe, model=model, unset_keys=unset)


def _beyond_our_llama(recipe: Recipe, config: dict[str, Any]) -> list[str]:
    """List what the model and the recipe ask for that only transformers' own code has."""
    names = config.get("architectures") or []
    if config.get("model_type") != "llama" or names not in ([], ["LlamaForCausalLM"]):
        name = names[0] if names and isinstance(names, list) else config.get("model_type")
        return [f"the architecture {name}"]
    rope = _rope(config) if isinstance(_rope(config), dict) else {}
    lacking = [f"{k}={config[k]}" for k, v in _REQUIRED_VALUES.items() if config.get(k, v) != v]
    fields = config | rope
    lacking += [
        f"{k}={fields[k]}" for k, off in _OFF_VALUES.items() if fields.get(k) not in (None, off)
    ]
    features = {
        f"{_scaling(rope)} RoPE scaling": _scaling(rope) not in ("default", "llama3"),
        "quantized weights": config.get("quantization_config"),
        "code of its own": recipe.model.trust_remote_code and config.get("auto_map"),
        "model.overrides": recipe.model.overrides,
        "LoRA": recipe.lora.rank,
    }
    return lacking + [name for name, is_used in features.items() if is_used]


def _rope(config: dict[str, Any]) -> Any:
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def _scaling(rope: dict[str, Any]) -> Any:
    return rope.get("rope_type") or rope.get("type") or "default"


def _llama_section(model: ModelSection, config: dict[str, Any]) -> ModelSection:
    try:
        return ModelSection(**_llama_keys(_HF_DEFAULTS | config))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"lacks {error}" if isinstance(error, KeyError) else f"has a bad value: {error}"
        raise InputError(
            f"{source_key(model)}: the config.json of {model.source} {problem}."
        ) from None


def _llama_keys(config: dict[str, Any]) -> dict[str, Any]:
    rope = _rope(config)
    keys = {ours: config[theirs] for ours, theirs in FIELDS.items()}
    keys["rope_theta"] = rope.get("rope_theta", config["rope_theta"])
    if _scaling(rope) == "llama3":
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
    config = {theirs: getattr(model, ours) for ours, theirs in FIELDS.items()} | _REQUIRED_VALUES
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


_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_TIED = "tie_word_embeddings"


def hf_key(ours: str) -> str:
    """The name that Hugging Face's Llama has for one of our parameters."""
    return ours if ours.startswith("lm_head.") else f"model.{ours}"


def with_checked_weights(recipe: Recipe, folder: Path) -> Recipe:
    """Raise InputError unless the files hold the model, and nothing else.

    As in transformers, a model whose config ties its embeddings is untied if its files have an
    output layer with other values.
    """
    if (folder / ADAPTER_FILE).exists():
        raise InputError(
            f"model.init_from: {folder} has an {ADAPTER_FILE}, and the adapter would be left "
            "out. Merge it with peft's `merge_and_unload`, and save the result in a new folder."
        )
    model = recipe.model
    if _has_head_of_its_own(model, folder):
        if "tie_embeddings" in set_by_user(recipe, "model") or _TIED in model.overrides:
            key = f"overrides.{_TIED}" if _TIED in model.overrides else "tie_embeddings"
            raise InputError(
                f"model.{key} is true, but {folder} has an {_HEAD} of its own, which "
                "would be lost. Take the key out of the recipe."
            )
        untied = model.hf_config and model.hf_config | {_TIED: False}
        recipe = with_derived_model(recipe, replace(model, tie_embeddings=False, hf_config=untied))
        _has_head_of_its_own(recipe.model, folder)
    return recipe


def _has_head_of_its_own(model: ModelSection, folder: Path) -> bool:
    """Check the files against the model. True if it ties two tensors that differ in the files."""
    if model.name == "transformers":
        from monarch_slurm.models.hf_config import build_on_meta
        from monarch_slurm.models.hf_weights import PretrainedWeights

        weights = PretrainedWeights(build_on_meta(model), folder)
        return model.tie_embeddings and weights.has_head_of_its_own()
    locate_weights(folder, model)
    found = saved_tensors(folder)
    has_both = model.tie_embeddings and {_EMBEDDING, _HEAD} <= found.keys()
    return has_both and digest_of(found[_EMBEDDING]) != digest_of(found[_HEAD])


def locate_weights(folder: Path, model: ModelSection) -> dict[str, SavedTensor]:
    """Find where each of our parameters is saved, reading only the files' headers."""
    found = saved_tensors(folder)
    either = found.get(_EMBEDDING) or found.get(_HEAD)
    if either and read_object(folder / "config.json").get("tie_word_embeddings"):
        found = {_EMBEDDING: either, _HEAD: either} | found
    located = {}
    for ours, shape in _shapes(model).items():
        saved = found.pop(name := hf_key(ours), None)
        if not saved or saved.shape != shape or saved.dtype not in FLOATS:
            has = f"has it as {saved.dtype} {list(saved.shape)}" if saved else "lacks it"
            raise InputError(
                f"model.init_from: config.json implies a floating-point {name} of shape "
                f"{list(shape)}, but {saved.path if saved else folder} {has}. Check that the "
                "files belong together."
            )
        located[ours] = saved
    # Old files hold RoPE's frequencies, which transformers too computes anew.
    if left := sorted(n for n in found if n != _HEAD and not n.endswith("rotary_emb.inv_freq")):
        raise InputError(
            f"model.init_from: {folder} has {first_names(left)}, for which the Llama of "
            "its config.json has no place. Correct the config, or save the model without those "
            "tensors."
        )
    return located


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
