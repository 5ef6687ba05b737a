"""Reads this rank's part of a Hugging Face model's weights, and no more."""

from pathlib import Path

import torch

from monarch_slurm.checkpoint.staging import local_shard
from monarch_slurm.hub.fetching import import_optional
from monarch_slurm.hub.weights import locate_weights
from monarch_slurm.train.llama import Llama

_BLOCK_VALUES = 2**22


@torch.no_grad()
def load_pretrained(model: Llama, folder: Path) -> None:
    safetensors = import_optional("safetensors", "model.init_from")
    located = locate_weights(folder, model.config)
    for name, parameter in model.named_parameters():
        local, offsets = local_shard(parameter)
        columns = [slice(at, at + size) for at, size in zip(offsets, local.shape, strict=True)][1:]
        rows = max(_BLOCK_VALUES * len(parameter) // parameter.numel(), 1)
        for first in range(0, len(local) if local.numel() else 0, rows):
            part, start = local[first : first + rows], offsets[0] + first
            # The file is mapped, and what was read counts as ours until it is closed.
            with safetensors.safe_open(located[name].path, "pt") as file:
                saved = file.get_slice(located[name].name)
                part.copy_(saved[(slice(start, start + len(part)), *columns)])
