"""In a rehearsal, each rank writes down what it trained on, staged and restored."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from monarch_slurm import compat
from monarch_slurm.checkpoint.staging import bytes_of, local_shard


class Audit:
    def __init__(self, path: Path, generation: int) -> None:
        self._path, self._generation = path, generation
        self._read: list[tuple[list[int], int]] = []

    def _write(self, kind: str, step: int, value: object) -> None:
        with self._path.open("a") as file:
            file.write(f"\n{json.dumps([kind, step, value])}")  # the last may have been torn

    def note_read(self, numbers: Sequence[int], batch: object) -> None:
        checksum = 0
        for leaf in compat.tree_leaves(batch):
            if isinstance(leaf, torch.Tensor):
                checksum = zlib.crc32(_bytes_of(leaf), checksum)
        self._read.append((list(numbers), checksum))

    def note_step(self, step: int, loss: float) -> None:
        read, self._read = self._read, []
        self._write("samples", step, read)
        self._write("numbers", step, [self._generation, [n for part, _ in read for n in part]])
        self._write("loss", step, loss)

    def note_state(self, kind: str, step: int, state: Iterable[torch.Tensor]) -> None:
        digest = hashlib.sha256()
        for tensor in state:
            digest.update(_bytes_of(tensor))
        self._write(kind, step, digest.hexdigest())


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return bytes_of(local_shard(tensor)[0]).cpu().numpy().data
