"""In a rehearsal, each rank writes down what it trained on, staged and restored."""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from monarch_slurm.checkpoint.staging import locate


class Audit:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._read: list[tuple[list[int], int]] = []

    def _write(self, kind: str, step: int, value: object) -> None:
        with self._path.open("a") as file:
            file.write(f"\n{json.dumps([kind, step, value])}")  # the last may have been torn

    def watching(self, read: Callable[[Sequence[int]], Any]) -> Callable[[Sequence[int]], Any]:
        def watched(numbers: Sequence[int]) -> Any:
            batch, checksum = read(numbers), 0
            for leaf in tree_leaves(batch):
                if isinstance(leaf, torch.Tensor):
                    checksum = zlib.crc32(_bytes_of(leaf), checksum)
            self._read.append((list(numbers), checksum))
            return batch

        return watched

    def note_step(self, step: int, loss: float) -> None:
        read, self._read = self._read, []
        self._write("samples", step, read)
        self._write("loss", step, loss)

    def note_state(self, kind: str, step: int, state: Iterable[torch.Tensor]) -> None:
        digest = hashlib.sha256()
        for tensor in state:
            digest.update(_bytes_of(tensor))
        self._write(kind, step, digest.hexdigest())


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return locate(tensor)[0].cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
