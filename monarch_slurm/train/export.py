"""Writes a checkpoint's weights as a Hugging Face folder, a few tensors at a time."""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from monarch_slurm.checkpoint import shards
from monarch_slurm.checkpoint.manifest import Manifest, find_damage
from monarch_slurm.checkpoint.metadata import read_metadata
from monarch_slurm.data.chat import end_of_turn_ids
from monarch_slurm.data.tokenizer import load_tokenizer
from monarch_slurm.data.vocabulary import HubTokenizer
from monarch_slurm.errors import CheckpointError, InputError
from monarch_slurm.hub.export_configs import (
    make_tokenizer_portable,
    set_token_ids,
    write_configs,
    write_json,
)
from monarch_slurm.hub.fetching import import_optional
from monarch_slurm.hub.weights import INDEX_FILE, SINGLE_FILE, hf_key
from monarch_slurm.rundir import RunDir, nearest_existing
from monarch_slurm.stored import StoredRecipe

FILE_BYTES = 2 * 2**30
"""Read into memory at a time, unless one tensor is larger."""


def export(rundir: RunDir, checkpoint: Path, out: Path, precision: str) -> None:
    """`out` appears whole or not at all."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    stored = StoredRecipe.read(rundir)
    if stored.recipe.run.runs_user_code:
        raise InputError(
            f"{rundir} ran your own script, whose model is unknown here. Its checkpoints load "
            "with torch.distributed.checkpoint."
        )
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists, and would be overwritten. Name a new folder.")
    if damage := find_damage(checkpoint, Manifest.read(checkpoint).files):
        raise CheckpointError(f"{checkpoint}: {damage}. Export another with --step.")
    out = out.resolve()  # a link may lead to another file system, where the draft must be too
    with _draft_of(out) as folder:
        if not stored.recipe.run.task:
            _describe(rundir, stored, folder, dtype)
        _write_weights(checkpoint, folder, dtype, str if stored.recipe.run.task else hf_key)


@contextlib.contextmanager
def _draft_of(out: Path) -> Iterator[Path]:
    """A hidden folder that becomes `out` if the block ends well, and is removed otherwise.

    A draft of the same `out` that SIGKILL or a crash has left is removed first.
    """
    home = nearest_existing(out.parent)
    prefix = f".export-{hashlib.sha256(os.fsencode(out)).hexdigest()[:16]}-"
    earlier = list(home.glob(f"{prefix}*"))
    with tempfile.TemporaryDirectory(prefix=prefix, dir=home) as aside:
        for draft in earlier:
            # Moved first, so that an export that is still writing it fails and publishes no part.
            with contextlib.suppress(OSError):
                shutil.rmtree(draft.rename(Path(aside, draft.name)))
        (folder := Path(aside, "model")).mkdir()
        yield folder
        out.parent.mkdir(parents=True, exist_ok=True)
        folder.replace(out)


def _write_weights(
    checkpoint: Path, folder: Path, dtype: torch.dtype, rename: Callable[[str], str]
) -> None:
    save_file = import_optional("safetensors.torch", "checkpoint export").save_file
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
        try:
            save_file(
                {rename(key): t for (_, key), t in state.items()}, folder / name, {"format": "pt"}
            )
        except import_optional("safetensors", "checkpoint export").SafetensorError as error:
            raise OSError(f"Cannot write {name}: {error}") from None
        (folder / name).chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private
        places |= dict.fromkeys(map(rename, wanted), name)
        total += sum(tensor.nbytes for tensor in state.values())
        del state
    if files[1:]:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": places})


def _files(checkpoint: Path) -> Iterator[dict[str, TensorStorageMetadata]]:
    wanted: dict[str, TensorStorageMetadata] = {}
    size = 0
    index = read_metadata(checkpoint).state_dict_metadata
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
    imported = rundir.imported_config if model.init_from else None
    write_configs(folder, model, str(dtype).removeprefix("torch."), imported)
    if not stored.corpus.has_tokenizer:
        return
    (tokenizer := load_tokenizer(stored.corpus, rundir.inputs)).save(folder)
    make_tokenizer_portable(folder)
    if not isinstance(tokenizer, HubTokenizer):
        set_token_ids(folder, [], None, [])
        return
    is_chat = stored.recipe.data.format == "chat"
    ends = end_of_turn_ids(tokenizer.for_transformers()) if is_chat else []
    ends += [] if tokenizer.eos_id is None else [tokenizer.eos_id]
    added = tokenizer.engine.get_added_tokens_decoder()
    special = [number for number, token in added.items() if token.special]
    set_token_ids(folder, ends, tokenizer.bos_id, special)
