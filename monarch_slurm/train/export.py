"""Writes a checkpoint's weights as a Hugging Face folder, a few tensors at a time."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from monarch_slurm.checkpoint import shards
from monarch_slurm.checkpoint.manifest import Manifest, find_damage
from monarch_slurm.data.tokenizer import load_tokenizer
from monarch_slurm.errors import CheckpointError, InputError
from monarch_slurm.hub.config import CONFIG_FILES, config_of, read_object
from monarch_slurm.hub.fetching import require
from monarch_slurm.hub.weights import INDEX_FILE, SINGLE_FILE, their_name
from monarch_slurm.rundir import RunDir
from monarch_slurm.stored import StoredRecipe

FILE_BYTES = 2 * 2**30
"""Read into memory at a time, unless one tensor is larger."""


def export(rundir: RunDir, checkpoint: Path, out: Path, precision: str) -> None:
    """`out` appears whole or not at all."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    stored = StoredRecipe.read(rundir)
    if stored.recipe.run.has_guest:
        raise InputError(
            f"{rundir} ran your own script, whose model is unknown here. Its checkpoints load "
            "with torch.distributed.checkpoint."
        )
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists, and would be overwritten. Name a new folder.")
    if damage := find_damage(checkpoint, Manifest.read(checkpoint).files):
        raise CheckpointError(f"{checkpoint}: {damage}. Export another with --step.")
    out = out.resolve()  # a link may lead to another file system, where the draft must be too
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as aside:
        (folder := Path(aside, "model")).mkdir()
        _write_weights(checkpoint, folder, dtype, str if stored.recipe.run.task else their_name)
        if not stored.recipe.run.task:
            _describe(rundir, stored, folder, dtype)
        folder.replace(out)


def _write_weights(
    checkpoint: Path, folder: Path, dtype: torch.dtype, rename: Callable[[str], str]
) -> None:
    save_file = require("safetensors.torch", "checkpoint export").save_file
    files, total = list(_files(checkpoint)), 0
    places: dict[str, str] = {}
    for number, wanted in enumerate(files, start=1):
        name = f"model-{number:05d}-of-{len(files):05d}.safetensors" if files[1:] else SINGLE_FILE
        state = {
            ("model", key): torch.empty(
                saved.size,
                dtype=dtype if (own := saved.properties.dtype).is_floating_point else own,
            )
            for key, saved in wanted.items()
        }
        shards.load(dict(state.items()), checkpoint)
        save_file(
            {rename(key): t for (_, key), t in state.items()}, folder / name, {"format": "pt"}
        )
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private
        places |= dict.fromkeys(map(rename, wanted), name)
        total += sum(tensor.nbytes for tensor in state.values())
        del state
    if files[1:]:
        _write(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": places})


def _files(checkpoint: Path) -> Iterator[dict[str, TensorStorageMetadata]]:
    wanted: dict[str, TensorStorageMetadata] = {}
    size = 0
    index = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    for key, saved in sorted(index.items()):
        if key.startswith("model.") and isinstance(saved, TensorStorageMetadata):
            own = saved.size.numel() * saved.properties.dtype.itemsize
            if wanted and size + own > FILE_BYTES:
                yield wanted
                wanted, size = {}, 0
            wanted[key.removeprefix("model.")] = saved
            size += own
    yield wanted


def _describe(rundir: RunDir, stored: StoredRecipe, folder: Path, dtype: torch.dtype) -> None:
    model = stored.recipe.model
    tokenizer = (
        load_tokenizer(stored.corpus, rundir.inputs) if stored.corpus.has_tokenizer else None
    )
    if tokenizer:
        tokenizer.save(folder)
    if model.init_from:
        for name in CONFIG_FILES:
            if (rundir.imported_config / name).exists():
                shutil.copyfile(rundir.imported_config / name, folder / name)
        config = read_object(folder / "config.json")
        longest = max(config.get("max_position_embeddings", 0), model.seq_len)
        config["max_position_embeddings"] = longest
    else:
        config = config_of(model)
        config["bos_token_id"] = tokenizer.bos_id if tokenizer else None
        config["eos_token_id"] = tokenizer.eos_id if tokenizer else None
    config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")
    _write(folder / "config.json", config)


def _write(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
