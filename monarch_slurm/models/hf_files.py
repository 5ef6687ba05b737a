"""Reads a Hugging Face folder's JSON files and the headers of its weights, without torch."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from monarch_slurm.data.hub import import_optional
from monarch_slurm.errors import InputError

CONFIG_FILES = ("config.json", "generation_config.json")
SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_config.json"
WEIGHT_FILES = ("model*.safetensors", INDEX_FILE, ADAPTER_FILE)
FLOATS = ("F64", "F32", "F16", "BF16")

_BLOCK_BYTES = 2**24


class SavedTensor(NamedTuple):
    """A tensor in a safetensors file."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


def read_object(path: Path, key: str = "model.init_from") -> dict[str, Any]:
    """Read one of a model's JSON files, or raise InputError, which names the recipe key."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"{key}: cannot read {path}: {error.strerror}. It takes a folder as "
            "`save_pretrained` or `monarch-slurm checkpoint export` writes it."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{key}: {path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{key}: {path} does not hold a JSON object.")
    return content


def saved_tensors(folder: Path) -> dict[str, SavedTensor]:
    """List the tensors in a model's files by name."""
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


def digest_of(saved: SavedTensor) -> bytes:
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


def first_names(names: list[str]) -> str:
    """List the first three names, and count the rest."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
