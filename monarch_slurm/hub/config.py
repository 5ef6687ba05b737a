"""Translates between a Hugging Face config.json and a recipe's `model` section."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from monarch_slurm.errors import InputError
from monarch_slurm.hub.fetching import fetch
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
_ONLY_VALUES = {"attention_bias": False, "mlp_bias": False, "hidden_act": "silu"}
_OFF_VALUES = {
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "transformers_weights": None,
}
"""Features that a config may leave out, set to null, or turn off with these values."""
_SHAPE_KEYS = ("dim", "layers", "heads", "kv_heads", "head_dim", "ffn_dim", "vocab_size")
_THEIR_DEFAULTS = {
    "num_key_value_heads": None,
    "head_dim": None,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "quantization_config": None,
}


def with_imported_model(recipe: Recipe, resumed: ModelSection | None = None) -> Recipe:
    """With the architecture of `model.init_from`, changed by the `model` keys that the user set.

    A run that resumes gives the model that it has, and then nothing is fetched.
    """
    source = recipe.model.init_from
    if not source:
        return recipe
    theirs = resumed or _published_model(source)
    given = {k: v for k, v in set_by_user(recipe, "model").items() if v is not None}
    own = vars(theirs) | {"kv_heads": theirs.kv_heads or theirs.heads}
    if theirs.heads > 0:  # `check_model` refuses the rest
        own["head_dim"] = theirs.head_width
    fixed = [*_SHAPE_KEYS, *["tie_embeddings"] * (not theirs.tie_embeddings)]
    if misfits := [name for name in fixed if given.get(name, own[name]) != own[name]]:
        listed = "; ".join(f"model.{n} is {given[n]}, but it has {own[n]}" for n in misfits)
        raise InputError(
            f"model.init_from: the weights of {source} do not fit the recipe: {listed}. Take "
            "those keys out of the recipe and its bases, or give them the model's values."
        )
    given |= {"init_from": source, "seq_len": recipe.model.seq_len}
    return with_derived_model(recipe, replace(theirs, **given))


def with_derived_model(recipe: Recipe, model: ModelSection) -> Recipe:
    """The keys that the user had left unset still count as unset."""
    unset = unset_keys(recipe)
    values = {f"model.{name}": value for name, value in vars(model).items()}
    unset |= {name: value for name, value in values.items() if name in unset}
    return replace(recipe, model=model, unset_keys=unset)


def _published_model(source: str) -> ModelSection:
    config = read_object(fetch("model.init_from", source, CONFIG_FILES) / "config.json")
    try:
        keys = _architecture(_THEIR_DEFAULTS | config, source)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"lacks {error}" if isinstance(error, KeyError) else f"has a bad value: {error}"
        raise InputError(f"model.init_from: the config.json of {source} {problem}.") from None
    return ModelSection(**keys)


def read_object(path: Path) -> dict[str, Any]:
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
    unsupported = [f"{k}={config[k]}" for k, v in _ONLY_VALUES.items() if config.get(k, v) != v]
    fields = config | rope
    unsupported += [
        f"{k}={fields[k]}" for k, off in _OFF_VALUES.items() if fields.get(k) not in (None, off)
    ]
    unsupported += [f"{scaling} RoPE scaling"] * (scaling not in ("default", "llama3"))
    unsupported += ["quantized weights"] * bool(config["quantization_config"])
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
    """In the older spelling of RoPE's keys, which transformers 4 and 5 both read."""
    config = {theirs: getattr(model, ours) for ours, theirs in _KEYS.items()} | _ONLY_VALUES
    scaling = {theirs: getattr(model, ours) for ours, theirs in _SCALING_KEYS.items()}
    is_scaled = model.rope_factor != 1
    return config | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": max(model.seq_len, is_scaled * (model.rope_original_len + 1)),
        "rope_theta": model.rope_theta,
        "rope_scaling": {"rope_type": "llama3", **scaling} if is_scaled else None,
    }
