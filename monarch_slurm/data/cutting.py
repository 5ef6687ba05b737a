"""Cuts one source into samples, and holds out its end."""

import bisect
import itertools
import os
from functools import cache
from pathlib import Path

import numpy as np

from monarch_slurm.data.arrays import Array, CheckedReader, FileArray, split_range
from monarch_slurm.data.parts import Source
from monarch_slurm.data.prepared import REPLY_BIT, PreparedTokens
from monarch_slurm.data.shuffle import shuffled_index, stable_hash
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe


class BatchBuffer:
    """Samples in the making. `marks` are a chat's replies, or where a text's documents start."""

    def __init__(self, count: int, recipe: Recipe) -> None:
        shape = (count, recipe.model.seq_len + 1)
        self.tokens = np.zeros(shape, np.int64)
        is_marked = recipe.data.mask_documents or recipe.data.format == "chat"
        self.marks = np.zeros(shape, bool) if is_marked else None


class SourceDataset:
    per_epoch: int
    held_out_samples: int

    def __init__(
        self, recipe: Recipe, source: Source, vocabulary: int, opener: CheckedReader, home: Path
    ) -> None:
        self._source = source
        self._vocabulary = vocabulary
        self._home = home
        self._opener = opener
        self._seq_len = recipe.model.seq_len
        self._bounds = [0, *itertools.accumulate(part.length for part in source.parts)]
        self._part = cache(lambda index: source.parts[index].open(opener, home))
        self._divide(recipe.data.validation_fraction, self._bounds[-1])

    def training(self, rows: BatchBuffer, row: int, number: int, seed: str) -> None:
        epoch, place = divmod(number, self.per_epoch)
        key = f"{seed}/{epoch}"
        self._training(rows, row, shuffled_index(place, self.per_epoch, key), key)

    def validation(self, rows: BatchBuffer, row: int, piece: int) -> None:
        raise NotImplementedError

    def _training(self, rows: BatchBuffer, row: int, piece: int, key: str) -> None:
        raise NotImplementedError

    def _divide(self, fraction: float, total: int) -> None:
        raise NotImplementedError

    def _known(self, tokens: Array, index: int) -> Array:
        """On a GPU, a token beyond the embedding would be an assertion that names nothing."""
        if tokens.dtype == np.uint8 and self._vocabulary > 255:
            return tokens
        for token in (int(tokens.max()), int(tokens.min())):
            if not 0 <= token < self._vocabulary:
                raise InputError(
                    f"{os.path.join(self._home, self._source.parts[index].path)} holds token "
                    f"{token}, and the model has {self._vocabulary} tokens. "
                    "Set model.vocab_size or data.tokenizer to what the data was made with."
                )
        return tokens


class TextDataset(SourceDataset):
    """Each epoch cuts the text, seen as a ring, at new places and visits the pieces anew."""

    def _divide(self, fraction: float, total: int) -> None:
        held_out = max(int(total * fraction), self._seq_len + 1) if fraction else 0
        self._ring = total - held_out
        self.per_epoch = (self._ring - 1) // self._seq_len
        self.held_out_samples = max(held_out - 1, 0) // self._seq_len
        if self.per_epoch < 1:
            raise InputError(
                f"{self._source.name} holds {total} tokens, which after validation is too few for "
                f"one sample of model.seq_len ({self._seq_len}) + 1. Add data, or lower "
                "model.seq_len or data.validation_fraction."
            )

    def _training(self, rows: BatchBuffer, row: int, piece: int, key: str) -> None:
        start = (stable_hash(key) + piece * self._seq_len) % self._ring
        end = start + self._seq_len + 1
        self._copy(rows, row, 0, start, min(end, self._ring))
        if end > self._ring:
            self._copy(rows, row, self._ring - start, 0, end - self._ring)

    def validation(self, rows: BatchBuffer, row: int, piece: int) -> None:
        start = self._ring + piece * self._seq_len
        self._copy(rows, row, 0, start, start + self._seq_len + 1)

    def _copy(self, rows: BatchBuffer, row: int, column: int, start: int, end: int) -> None:
        for index, first, last in split_range(self._bounds, start, end):
            part, shift = self._part(index), column - first
            rows.tokens[row, column : last + shift] = self._known(part.read(first, last), index)
            if rows.marks is not None:
                rows.marks[row, part.document_starts(first, last) + shift] = True
            column = last + shift


class ChatDataset(SourceDataset):
    """A sample is one conversation from its start, so that no reply is seen without its prompt.

    A conversation is no sample if `model.seq_len` cuts off all its replies.
    """

    def _divide(self, fraction: float, total: int) -> None:
        self._kept_before: FileArray | tuple[()] = ()
        if truncation := self._source.truncation:
            path = os.path.join(self._home, truncation.path)
            self._kept_before = FileArray(self._opener, path, "<u8", truncation.left_out)
        total -= len(self._kept_before)
        self.held_out_samples = max(int(total * fraction), 1) if fraction else 0
        self.per_epoch = total - self.held_out_samples
        if self.per_epoch < 1:
            raise InputError(
                f"{self._source.name} holds one conversation with a reply within model.seq_len, "
                "which after validation is too few for one sample. Add data, or set "
                "data.validation_fraction=0."
            )

    def _training(self, rows: BatchBuffer, row: int, piece: int, key: str) -> None:
        self._copy(rows, row, piece)

    def validation(self, rows: BatchBuffer, row: int, piece: int) -> None:
        self._copy(rows, row, self.per_epoch + piece)

    def _copy(self, rows: BatchBuffer, row: int, sample: int) -> None:
        conversation = sample + bisect.bisect_right(self._kept_before, sample)
        index = bisect.bisect_right(self._bounds, conversation) - 1
        part = self._part(index)
        assert isinstance(part, PreparedTokens) and rows.marks is not None
        tokens = part.document(conversation - self._bounds[index], self._seq_len + 1)
        rows.tokens[row, : len(tokens)] = self._known(tokens % REPLY_BIT, index)
        rows.marks[row, : len(tokens)] = tokens >= REPLY_BIT


def source_dataset(
    recipe: Recipe, source: Source, vocabulary: int, opener: CheckedReader, home: Path
) -> SourceDataset:
    kind = ChatDataset if recipe.data.format == "chat" else TextDataset
    return kind(recipe, source, vocabulary, opener, home)
