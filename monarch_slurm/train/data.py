"""Samples of byte tokens. Which sample comes when follows from the seed and its number alone."""

import bisect
import hashlib
import itertools
import os
from collections.abc import Sequence
from functools import lru_cache
from io import FileIO

import torch

from monarch_slurm.recipe.corpus import Corpus, validation_bytes
from monarch_slurm.recipe.schema import Recipe

_OPEN_FILES = 256
_ROUNDS = 6


class Samples:
    """A sample is `seq_len + 1` bytes: the inputs and, one place on, the targets."""

    def __init__(self, recipe: Recipe, corpus: Corpus) -> None:
        self._files = corpus.files
        self._starts = [0, *itertools.accumulate(corpus.sizes)]
        self._open = lru_cache(_OPEN_FILES)(FileIO)
        self._seed = recipe.run.seed
        self._seq_len = recipe.model.seq_len
        held_out = validation_bytes(recipe, self._starts[-1])
        self._training_bytes = self._starts[-1] - held_out
        self.per_epoch = (self._training_bytes - 1) // self._seq_len
        self._held_out_samples = max(held_out - 1, 0) // self._seq_len
        self.validation_count = min(self._held_out_samples, recipe.train.eval_samples or held_out)

    def training(self, numbers: Sequence[int]) -> torch.Tensor:
        """The samples with these numbers, counted from the start of the run."""
        rows = []
        for start in map(self.start_of, numbers):
            before_end = min(self._seq_len + 1, self._training_bytes - start)
            rows.append(
                self._read(start, before_end) + self._read(0, self._seq_len + 1 - before_end)
            )
        return self._tokens(rows)

    def start_of(self, number: int) -> int:
        """Each epoch cuts the text, seen as a ring, at new places and visits the pieces anew."""
        epoch, place = divmod(number, self.per_epoch)
        key = f"{self._seed}/{epoch}"
        piece = shuffled(place, self.per_epoch, key)
        return (_hash(key) + piece * self._seq_len) % self._training_bytes

    def validation(self, numbers: Sequence[int]) -> torch.Tensor:
        pieces = (number * self._held_out_samples // self.validation_count for number in numbers)
        starts = (self._training_bytes + piece * self._seq_len for piece in pieces)
        return self._tokens([self._read(start, self._seq_len + 1) for start in starts])

    def _tokens(self, rows: list[bytes]) -> torch.Tensor:
        flat = torch.frombuffer(bytearray().join(rows), dtype=torch.uint8)
        return flat.view(len(rows), self._seq_len + 1).long()

    def _read(self, start: int, length: int) -> bytes:
        text = b""
        while len(text) < length:
            position = start + len(text)
            index = bisect.bisect_right(self._starts, position) - 1
            wanted = min(length - len(text), self._starts[index + 1] - position)
            path = self._files[index]
            part = os.pread(self._open(path).fileno(), wanted, position - self._starts[index])
            if not part:
                raise OSError(f"{path} has shrunk since the run began")
            text += part
        return text


def shuffled(index: int, count: int, key: str) -> int:
    """Where a permutation of `range(count)` sends `index`. A Feistel network needs no table."""
    bits = max((count - 1).bit_length() + 1, 2) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_hash(f"{key}/{turn}/{right}") & mask)
        index = left << bits | right
        if index < count:
            return index


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def split_batch(batch: range, workers: int, rank: int, micro_batch: int | None) -> list[range]:
    """One rank's micro-batches. All ranks get equally many, so some may be empty."""
    share = batch[rank * len(batch) // workers : (rank + 1) * len(batch) // workers]
    largest = -(-len(batch) // workers)
    size = micro_batch or largest
    return [share[start : start + size] for start in range(0, largest, size)]
