"""Builds the config and the model of transformers that a recipe's `model` section describes.

Importing this module imports neither torch nor transformers.
"""

import copy
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

from monarch_slurm.data.hub import import_optional
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import ModelSection

CONFIG_CLASS, MODEL_CLASS = "AutoConfig", "AutoModelForCausalLM"
"""The entries of a config's `auto_map` that name the classes in a model's own code."""


def import_transformers() -> Any:
    """Import transformers, or raise InputError to say how to install it."""
    return import_optional("transformers", "model.name=transformers")


def config_of(section: ModelSection) -> Any:
    """Make a new `PreTrainedConfig` from `section.hf_config`."""
    assert section.hf_config is not None
    fields = copy.deepcopy(section.hf_config)
    return config_class(fields, section.code_dir).from_dict(fields)


def config_class(fields: dict[str, Any], code_dir: str | None) -> Any:
    """The class of a config with these fields: transformers', or that of the model's own code."""
    if code_dir and CONFIG_CLASS in fields["auto_map"]:
        return _own_class(code_dir, fields["auto_map"][CONFIG_CLASS])
    return import_transformers().CONFIG_MAPPING[fields["model_type"]]


def model_class(section: ModelSection) -> Any:
    """The model's `PreTrainedModel` class. This imports its module."""
    assert section.hf_config is not None
    if section.code_dir:
        return _own_class(section.code_dir, section.hf_config["auto_map"][MODEL_CLASS])
    mapping = import_transformers().MODEL_FOR_CAUSAL_LM_MAPPING
    return mapping[config_class(section.hf_config, None)]


def build_on_meta(section: ModelSection, **options: Any) -> Any:
    """Build the model in fp32 on the meta device. The options are those of `from_config`."""
    import torch

    from monarch_slurm import compat_transformers

    kind, config = model_class(section), config_of(section)
    if config.sub_configs.get("text_config", False) is kind.config_class:
        config = config.get_text_config()
    with torch.device("meta"):
        return compat_transformers.from_config(kind, config, **{"dtype": torch.float32} | options)


def code_files(section: ModelSection) -> list[Path]:
    """The files of the model's own code that its config and model classes need."""
    if not (section.code_dir and section.hf_config):
        return []
    from transformers.dynamic_module_utils import get_relative_import_files

    references = section.hf_config["auto_map"].values()
    first = {Path(section.code_dir, f"{name.rpartition('.')[0]}.py") for name in references}
    return sorted(first | {Path(f) for path in first for f in get_relative_import_files(path)})


def _own_class(code_dir: str, reference: str) -> Any:
    """Import `module.Class` from the folder, as a package, so that relative imports work.

    transformers' own loader copies the code into a cache in the home directory, which the workers
    would all write at once, and may not be able to write at all.
    """
    package = f"hf_model_code_{hashlib.sha256(os.fsencode(code_dir)).hexdigest()[:16]}"
    if package not in sys.modules:
        spec = importlib.machinery.ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [code_dir]
        sys.modules[package] = importlib.util.module_from_spec(spec)
    module, _, name = reference.rpartition(".")
    try:
        return getattr(importlib.import_module(f"{package}.{module}"), name)
    except Exception as error:
        raise InputError(
            f"model.trust_remote_code: importing {reference} from {code_dir} raised "
            f"{type(error).__name__}: {error}. Install what it needs, which may be another release "
            "of transformers."
        ) from None
