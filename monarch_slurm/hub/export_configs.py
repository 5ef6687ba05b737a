"""Writes an exported model's configs, so that transformers 4.55 and 5 read them alike."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from monarch_slurm.hub.config import hf_config, read_object
from monarch_slurm.recipe.schema import ModelSection

# transformers 5 prefers the first two to `rope_theta` and `rope_scaling`, and transformers 4
# ignores them. `auto_map` names code that is not exported.
_DROPPED_KEYS = ("rope_parameters", "original_max_position_embeddings", "auto_map")
# Each of these would make some release of transformers change what tokenizer.json does.
_DROPPED_TOKENIZER_KEYS = ("auto_map", "backend", "add_bos_token", "add_eos_token")


def write_configs(folder: Path, model: ModelSection, dtype: str, imported: Path | None) -> None:
    """`imported` has the configs of the model that the run began from, whose other fields stay."""
    config: dict[str, Any] = {"bos_token_id": None, "eos_token_id": None}
    generation = None
    if imported:
        config = {"max_position_embeddings": 2048} | read_object(imported / "config.json")
        if (imported / "generation_config.json").exists():
            generation = read_object(imported / "generation_config.json")
    ours = hf_config(model) | {"dtype": dtype, "torch_dtype": dtype}
    length = "max_position_embeddings"
    ours[length] = max(ours[length], config.get(length, 0))
    config = {key: value for key, value in config.items() if key not in _DROPPED_KEYS} | ours
    if generation is None:
        generation = {key: value for key, value in config.items() if key.endswith("_token_id")}
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", generation)


def set_token_ids(folder: Path, ends: Sequence[int], bos: int | None, special: list[int]) -> None:
    """Make generation stop at `ends` and begin with `bos`, in both configs.

    An imported model's own ids stay too, if they are among the tokenizer's `special` ones. With
    another tokenizer than the model's, they may well be ordinary text.
    """
    for name in ("config.json", "generation_config.json"):
        content = read_object(folder / name)
        theirs = content.get("eos_token_id")
        theirs = theirs if isinstance(theirs, list) else [theirs]
        stops = list(dict.fromkeys([*ends, *(token for token in theirs if token in special)]))
        content["eos_token_id"] = stops if stops[1:] else next(iter(stops), None)
        for key in ("bos_token_id", "pad_token_id"):
            content[key] = content.get(key) if content.get(key) in special else None
        if bos is not None:
            content["bos_token_id"] = bos
        write_json(folder / name, content)


def make_tokenizer_portable(folder: Path) -> None:
    """Have every release use tokenizer.json as it is, which is how training used it.

    transformers 5 rebuilds the rules of a tokenizer that has a class of its own, and saves a
    class name and a list of tokens that transformers 4 cannot load.
    """
    path = folder / "tokenizer_config.json"
    config = read_object(path) if path.exists() else {}
    config = {key: value for key, value in config.items() if key not in _DROPPED_TOKENIZER_KEYS}
    if not isinstance(config.get("extra_special_tokens", {}), dict):
        config["additional_special_tokens"] = config.pop("extra_special_tokens") or []
    splitting = read_object(folder / "tokenizer.json").get("pre_tokenizer") or {}
    config["add_prefix_space"] = bool(splitting.get("add_prefix_space"))
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    # transformers 4 would add token_type_ids, which `generate` refuses.
    config["model_input_names"] = ["input_ids", "attention_mask"]
    write_json(path, config)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
