"""Turns a config.json and the user's changes into the `model` section of a transformers model.

Whatever cannot be trained is refused here, before any weights are downloaded.
"""

import contextlib
import copy
import dataclasses
import difflib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from monarch_slurm.data.hub import fetch
from monarch_slurm.errors import InputError
from monarch_slurm.models.hf_config import (
    CONFIG_CLASS,
    MODEL_CLASS,
    build_on_meta,
    config_class,
    import_transformers,
    model_class,
)
from monarch_slurm.recipe.keys import source_key
from monarch_slurm.recipe.schema import ModelSection

MAX_LAYERS = 2**12

FIELDS = {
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
"""The field of a config that each of these `model` keys stands for."""
SHAPE_KEYS = ("dim", "layers", "heads", "kv_heads", "head_dim", "ffn_dim", "vocab_size")

_ROPE = "rope_parameters"
_ROPE_SCALING_KEYS = (
    "rope_factor",
    "rope_original_len",
    "rope_low_freq_factor",
    "rope_high_freq_factor",
)
_UNSCALED_ROPE_FIELDS = ("rope_type", "rope_theta", "partial_rotary_factor")
_MORE_YARN_FIELDS = ("truncate", "mscale", "mscale_all_dim")
_NOT_STORED = ("transformers_version", "_name_or_path", "quantization_config", "auto_map")
_NOT_CHANGED = ("model_type", "architectures", "dtype")
_LENGTH = "max_position_embeddings"


def transformers_section(model: ModelSection, path: Path, given: dict[str, Any]) -> ModelSection:
    """Resolve the config in the file `path`. `given` has the `model` keys that the user set."""
    with _as_input_error(f"{source_key(model)}: transformers cannot use {path}"):
        fields, _ = import_transformers().PreTrainedConfig.get_config_dict(str(path))
        _check_quantization(model, fields)
        code_dir, auto_map = _own_code(model, path, fields)
        config = config_class(fields | auto_map, code_dir).from_dict(fields)
        config = config if code_dir else _language_model(model, config)
    changes = _changes(model, config, given)
    with _as_input_error(f"model.overrides: transformers refuses this config of {model.source}"):
        config = _changed(config, changes)
    _check_effects(config, changes)
    _check_causal(model, config)
    section = replace(
        model,
        name="transformers",
        hf_config=_fields_of(config) | auto_map,
        code_dir=code_dir,
        **_sizes(config.get_text_config()) | {k: v for k, v in given.items() if k in FIELDS},
    )
    if section.layers > MAX_LAYERS:
        raise InputError(f"{model.source} has {section.layers} layers. The limit is {MAX_LAYERS}.")
    with _as_input_error(f"{source_key(model)}: transformers cannot build {model.source}"):
        section = _with_architecture(section)
        _check_length(section, config)
    return section


@contextlib.contextmanager
def _as_input_error(context: str) -> Iterator[None]:
    """transformers and a model's own code raise errors of any type for a bad config."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        problem = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"{context}: {type(error).__name__}: {problem}.") from None


def _fields_of(config: Any) -> dict[str, Any]:
    """The config as it reads back from the run's recipe.json."""
    fields = {name: value for name, value in config.to_dict().items() if name not in _NOT_STORED}
    return dict(json.loads(json.dumps(fields)))


def _sizes(config: Any) -> dict[str, Any]:
    """The `model` keys that the config has a single value for."""
    fields = _fields_of(config)
    values = {key: fields.get(config.attribute_map.get(name, name)) for key, name in FIELDS.items()}
    return {key: value for key, value in values.items() if isinstance(value, int | float)}


# Which model is meant.


def _check_quantization(model: ModelSection, fields: dict[str, Any]) -> None:
    quantization = fields.get("quantization_config") or {}
    method = quantization.get("quant_method", "an unknown method")
    if model.init_from and quantization and method != "mxfp4":
        raise InputError(
            f"model.init_from: {model.source} has quantized weights ({method}), which cannot be "
            "trained. Name the model in bf16 or fp32 that it was made from."
        )
    if model.init_from and fields.get("transformers_weights"):
        raise InputError(
            f"model.init_from: {model.source} has transformers_weights="
            f"{fields['transformers_weights']}, and only files with the usual names are read. "
            "Load it with transformers, and save it with `save_pretrained`."
        )


def _own_code(
    model: ModelSection, path: Path, fields: dict[str, Any]
) -> tuple[str | None, dict[str, Any]]:
    """The folder of the model's own code and its `auto_map` field, if that code is to be used."""
    transformers, kind = import_transformers(), fields.get("model_type")
    named = fields.get("auto_map") or {}
    if not (MODEL_CLASS in named and model.trust_remote_code):
        if kind in transformers.CONFIG_MAPPING:
            return None, {}
        advice = "Check its model_type, or upgrade transformers."
        if MODEL_CLASS in named:
            advice = "It comes with code of its own. To run that, set model.trust_remote_code=true."
        raise InputError(
            f"{source_key(model)}: {model.source} has the model type {kind}, which transformers "
            f"{transformers.__version__} does not know. {advice}"
        )
    # A reference is `module.Class`, or `owner/name--module.Class` for code in another repository.
    parts = {
        key: named[key].rpartition("--") for key in (CONFIG_CLASS, MODEL_CLASS) if key in named
    }
    homes = {home for home, _, _ in parts.values()}
    if len(homes) > 1:
        raise InputError(
            f"{source_key(model)}: the auto_map of {model.source} names code in several "
            "repositories. Copy that code into one folder with the model."
        )
    own = str(path.parent) if _is_file(model) else model.source
    folder = fetch(source_key(model), homes.pop() or own or "", ["*.py"])
    return str(folder), {"auto_map": {key: part[2] for key, part in parts.items()}}


def _is_file(model: ModelSection) -> bool:
    return Path(model.source or "").expanduser().is_file()


def _language_model(model: ModelSection, config: Any) -> Any:
    """The config itself, or that of the language model inside a multimodal model."""
    causal, text = import_transformers().MODEL_FOR_CAUSAL_LM_MAPPING, config.get_text_config()
    names = config.architectures or []
    if not config.is_encoder_decoder and text is not config and type(text) in causal:
        # These belong to the whole model, which has the output layer and generates the text.
        for name in ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id"):
            if getattr(config, name, None) is not None:
                setattr(text, name, getattr(config, name))
        return text
    is_other_head = any("For" in name[1:] for name in names) and not any(
        part in name for name in names for part in ("CausalLM", "LMHead", "Generation", "Model")
    )
    if config.is_encoder_decoder or type(config) not in causal or is_other_head:
        raise InputError(
            f"{source_key(model)}: {model.source} is a {', '.join(names) or config.model_type}, "
            "which is not a causal language model. Train it as a run.task."
        )
    return config


def _check_causal(model: ModelSection, config: Any) -> None:
    is_encoder = type(config) in import_transformers().MODEL_FOR_MASKED_LM_MAPPING
    settings = {"is_causal": False, "use_bidirectional_attention": True}
    for name, value in (settings | ({"is_decoder": False} if is_encoder else {})).items():
        if getattr(config, name, None) is value:
            raise InputError(
                f"{source_key(model)}: {model.source} ({config.model_type}) has {name}={value}, so "
                "it is not a causal language model. Train it as a run.task."
            )


def _with_architecture(section: ModelSection) -> ModelSection:
    assert section.hf_config is not None
    names = {"architectures": [model_class(section).__name__]}
    return replace(section, hf_config=section.hf_config | names)


def _check_length(section: ModelSection, config: Any) -> None:
    """Refuse a `seq_len` beyond the model's longest, if any tensor is sized by that length."""
    assert section.hf_config is not None
    shapes = tensor_shapes(section)
    name = config.attribute_map.get(_LENGTH, _LENGTH)
    longest = section.hf_config.get(name)
    if not isinstance(longest, int) or not 0 < longest < section.seq_len:
        return
    longer = replace(section, hf_config=section.hf_config | {name: section.seq_len})
    if tables := [key for key, shape in tensor_shapes(longer).items() if shapes.get(key) != shape]:
        other = "" if section.init_from else f", or raise model.overrides.{name}"
        raise InputError(
            f"model.seq_len is {section.seq_len}, but {tables[0]} of {section.source} has only "
            f"{longest} positions. Lower model.seq_len{other}."
        )


def tensor_shapes(section: ModelSection) -> dict[str, tuple[int, ...]]:
    """The shape of each parameter and buffer of a transformers model."""
    model = build_on_meta(section)
    return {name: tuple(t.shape) for name, t in (*model.named_parameters(), *model.named_buffers())}


# The user's changes.


@dataclasses.dataclass(frozen=True)
class _Change:
    key: str
    """The recipe key that asks for it."""
    path: tuple[str, ...]
    value: Any


def _changes(model: ModelSection, config: Any, given: dict[str, Any]) -> list[_Change]:
    """Collect `model.overrides` and the keys of our Llama's shape, as changes to known fields."""
    for name in _ROPE_SCALING_KEYS:
        if given.get(name, default := getattr(ModelSection(), name)) != default:
            raise InputError(
                f"model.{name} is for the built-in Llama only. For {model.source}, set the fields "
                f"of model.overrides.{_ROPE}."
            )
    names = FIELDS | {"rope_theta": "rope_theta"}
    wanted = [(f"model.{key}", names[key], given[key]) for key in names if key in given]
    wanted += [(f"model.overrides.{name}", name, value) for name, value in model.overrides.items()]
    fields = _fields_of(config)
    changes: dict[tuple[str, ...], _Change] = {}
    for key, name, value in wanted:
        path = _field_path(config, fields, name)
        _check_known(model, key, path, fields)
        if path == (_ROPE,) and not value:  # `rope_scaling: null` is how scaling is turned off.
            path, value = (_ROPE, "rope_type"), "default"
            _check_known(model, key, path, fields)
        if type(value) is int and _is_float_field(path, fields):
            value = float(value)  # transformers refuses 4 where it wants 4.0.
        if path in changes and changes[path].value != value:
            raise InputError(f"{changes[path].key} and {key} set the same field. Keep one.")
        changes[path] = _Change(key, path, value)
    if model.init_from:
        _check_shapes_kept(model, config, list(changes.values()))
    return list(changes.values())


def _field_path(config: Any, fields: dict[str, Any], name: str) -> tuple[str, ...]:
    """Follow the other names that a field has in transformers, and in published configs."""
    path = name.split(".")
    if path[0] == "text_config" and path[1:] and "text_config" not in fields:
        path = path[1:]
    path[0] = config.attribute_map.get(path[0], path[0])
    if _ROPE in fields and path[0] not in fields:
        older = {"rope_scaling": [_ROPE], "rope_theta": [_ROPE, "rope_theta"]}
        path[:1] = older.get(path[0], path[:1])
    if path[0] == _ROPE and path[-1] == "type":
        path[-1] = "rope_type"
    return tuple(path)


def _is_float_field(path: tuple[str, ...], fields: dict[str, Any]) -> bool:
    if path[0] == _ROPE:
        return not path[-1].endswith(_LENGTH)
    return isinstance(fields.get(path[0]), float)


def _known_paths(fields: dict[str, Any]) -> Iterator[tuple[str, ...]]:
    from transformers.modeling_rope_utils import RopeParameters

    if "rope_type" in fields:
        fields = dict.fromkeys([*RopeParameters.__annotations__, *_MORE_YARN_FIELDS]) | fields
    for name, value in fields.items():
        yield (name,)
        if isinstance(value, dict):
            yield from ((name, *path) for path in _known_paths(value))


def _check_known(
    model: ModelSection, key: str, path: tuple[str, ...], fields: dict[str, Any]
) -> None:
    if path[0] in (*_NOT_STORED, *_NOT_CHANGED):
        raise InputError(f"{key}: this field of a config cannot be changed. Take the key out.")
    known = list(_known_paths(fields))
    # A field that is null may stand for a table, whose entries are then unknown.
    if path in known or (path[0] in fields and fields[path[0]] is None):
        return
    names = [".".join(each) for each in known]
    nearest = [name for name in names if name.endswith(f".{path[-1]}")]
    nearest = nearest or difflib.get_close_matches(".".join(path).lower(), names, n=1)
    advice = f"Its fields are: {', '.join(sorted(fields))}."
    if nearest:
        advice = f"Did you mean {' or '.join(f'model.overrides.{name}' for name in nearest)}?"
    raise InputError(f"{key}: the config of {model.source} has no {'.'.join(path)}. {advice}")


def _check_shapes_kept(model: ModelSection, config: Any, changes: list[_Change]) -> None:
    own: dict[tuple[str, ...], str] = {
        (config.attribute_map.get(FIELDS[key], FIELDS[key]),): key for key in SHAPE_KEYS
    }
    sizes = _sizes(config)
    misfits = [
        f"{change.key} is {change.value}, but it has {sizes[key]}"
        for change in changes
        if (key := own.get(change.path, "")) in sizes and change.value != sizes[key]
    ]
    if misfits:
        raise InputError(
            f"model.init_from: the weights of {model.source} do not fit the recipe: "
            f"{'; '.join(misfits)}. Take those keys out of the recipe and its bases, or give them "
            "the model's values."
        )


def _changed(config: Any, changes: list[_Change]) -> Any:
    """Build the config anew with the changes, so that the fields that it derives follow them."""
    if not changes:
        return config
    before, kind = _fields_of(config), type(config)
    changed = {change.path[0] for change in changes}
    fields = copy.deepcopy(before)
    for field in dataclasses.fields(kind):
        if field.default is None and field.name not in changed and _is_derived(config, field.name):
            del fields[field.name]
    for change in changes:
        table = fields
        for name in change.path[:-1]:
            table = _table_at(table, name)
        table[change.path[-1]] = copy.deepcopy(change.value)
        if change.path[-1] == "rope_type":
            table.pop("type", None)  # Its older name would keep the old value.
    # A list with an entry for each layer, which the config cannot derive, repeats its pattern.
    depth = kind.attribute_map.get(FIELDS["layers"], FIELDS["layers"])
    if depth in changed and 0 < fields[depth] <= MAX_LAYERS:
        for name in fields.keys() - changed:
            is_per_layer = isinstance(fields[name], list) and len(fields[name]) == before[depth]
            if is_per_layer and ("layer" in name or "block" in name):
                fields[name] = _repeated(fields[name], fields[depth])
    elif depth in changed:
        raise InputError(f"The number of layers must be from 1 to {MAX_LAYERS}: {fields[depth]}.")
    return kind.from_dict(fields)


def _table_at(table: dict[str, Any], name: str) -> Any:
    if table.get(name) is None:
        table[name] = {}
    return table[name]


def _is_derived(config: Any, name: str) -> bool:
    """True if the config computes this very value for the field when it is left out."""
    fields = _fields_of(config)
    if (value := fields.pop(name, None)) is None:
        return False
    try:
        return bool(_fields_of(type(config).from_dict(fields)).get(name) == value)
    except Exception:  # The config cannot do without the field.
        return False


def _repeated(items: list[Any], length: int) -> list[Any]:
    period = next(n for n in range(1, len(items) + 1) if items[n:] == items[:-n])
    return [items[at % period] for at in range(length)]


def _check_effects(config: Any, changes: list[_Change]) -> None:
    """Refuse a change that the config has discarded, or that the model would not look at."""
    fields = _fields_of(config)
    for change in changes:
        table = fields
        for name in change.path[:-1]:
            table = table.get(name) or {}
        if (found := table.get(change.path[-1])) != change.value and change.value is not None:
            raise InputError(
                f"{change.key} would have no effect: with the other fields of this config, "
                f"transformers makes it {found}. Override the field that turns it on as well."
            )
        if table.get("rope_type") == "default" and change.path[-1] not in _UNSCALED_ROPE_FIELDS:
            raise InputError(
                f"{change.key} would have no effect, as the rope_type beside it is default. "
                "Override that too, as with yarn or linear."
            )
