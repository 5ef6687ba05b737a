"""Reads training and validation samples by number. A sample depends only on that and the seed."""

import bisect
import itertools
import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from monarch_slurm.data.corpus import Corpus, Source
from monarch_slurm.data.sampler import (
    MixtureSampler,
    interleave,
    samples_per_source,
    shuffled_index,
    stable_hash,
)
from monarch_slurm.data.token_files import (
    REPLY_BIT,
    Array,
    CheckedReader,
    FileArray,
    PreparedTokens,
    split_range,
)
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.phases import mixture_starts
from monarch_slurm.recipe.schema import Recipe


class BatchBuffer:
    """The arrays of a batch being read. `marks` flag chat replies, or the starts of documents."""

    def __init__(self, count: int, recipe: Recipe) -> None:
        shape = (count, recipe.model.seq_len + 1)
        self.tokens = np.zeros(shape, np.int64)
        is_marked = recipe.data.mask_documents or recipe.data.format == "chat"
        self.marks = np.zeros(shape, bool) if is_marked else None


class SourceDataset:
    """Cuts one source into samples, and holds out its end for validation."""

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
        """Reads this source's training sample `number` into a row. Each epoch is shuffled anew."""
        epoch, place = divmod(number, self.per_epoch)
        key = f"{seed}/{epoch}"
        self._training(rows, row, shuffled_index(place, self.per_epoch, key), key)

    def validation(self, rows: BatchBuffer, row: int, piece: int) -> None:
        """Reads one of the `held_out_samples` into a row."""
        raise NotImplementedError

    def _training(self, rows: BatchBuffer, row: int, piece: int, key: str) -> None:
        """Reads one of the `per_epoch` samples into a row. `key` seeds this epoch."""
        raise NotImplementedError

    def _divide(self, fraction: float, total: int) -> None:
        """Sets `per_epoch` and `held_out_samples`, or refuses a source that is too small."""
        raise NotImplementedError

    def _known(self, tokens: Array, index: int) -> Array:
        """Refuses a token beyond the embedding, which on a GPU would fail without naming a file."""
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
    """Treats the training text as a ring, which each epoch cuts into samples at a new offset."""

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
    """Opens one source as a dataset of the recipe's format."""
    kind = ChatDataset if recipe.data.format == "chat" else TextDataset
    return kind(recipe, source, vocabulary, opener, home)


class TokenBatch(NamedTuple):
    """A batch of samples for the language model."""

    tokens: NDArray[np.int64]
    """[n, seq_len + 1]: the inputs and, shifted by one, the targets."""
    counted: NDArray[np.bool_] | None
    """[n, seq_len]: the targets that are in the loss, or None if all are. A row may have none."""
    documents: NDArray[np.int32] | None
    """[n, seq_len]: each input's document, rising from 0 in each row, with data.mask_documents."""


class TokenDataset:
    """The samples of a whole corpus, numbered from the start of the run across all mixtures."""

    def __init__(self, recipe: Recipe, corpus: Corpus, home: Path) -> None:
        self._recipe = recipe
        vocabulary, opener = recipe.model.vocab_size or corpus.vocab_size or 0, CheckedReader()
        self._cutters = [
            source_dataset(recipe, source, vocabulary, opener, home) for source in corpus.sources
        ]
        # Validation keeps to the first mixture, whose sources come first.
        self._shares = [source.share for source in corpus.sources if source.share]
        held_out = sum(cutter.held_out_samples for cutter in self._cutters[: len(self._shares)])
        self.validation_count = min(held_out, recipe.train.eval_samples or held_out)
        self._validated = samples_per_source(self.validation_count, self._shares)
        self._mixtures = corpus.mixtures
        self.start_mixtures_at(mixture_starts(recipe))

    def start_mixtures_at(self, starts: Mapping[int, int]) -> None:
        """Sets the number of each later mixture's first sample, given by the step of its phase."""
        mixtures = [(0, self._shares)]
        for mixture in self._mixtures:
            mixtures.append((max(starts[mixture.step], mixtures[-1][0]), mixture.shares))
        self._dealer = MixtureSampler(mixtures)

    def training(self, numbers: Sequence[int]) -> TokenBatch:
        """Returns the training samples with these numbers."""
        rows, seed = BatchBuffer(len(numbers), self._recipe), self._recipe.run.seed
        for row, number in enumerate(numbers):
            source, turn = self._dealer.deal(number)
            key = f"{seed}+{source}" if source else str(seed)
            self._cutters[source].training(rows, row, turn, key)
        return self._batch(rows)

    def validation(self, numbers: Sequence[int]) -> TokenBatch:
        """Returns samples below `validation_count`, which spread by weight over the held-out data."""
        rows = BatchBuffer(len(numbers), self._recipe)
        for row, number in enumerate(numbers):
            source, turn = interleave(number, self._shares)
            cutter = self._cutters[source]
            cutter.validation(rows, row, turn * cutter.held_out_samples // self._validated[source])
        return self._batch(rows)

    def _batch(self, rows: BatchBuffer) -> TokenBatch:
        if rows.marks is None:
            return TokenBatch(rows.tokens, None, None)
        data = self._recipe.data
        if data.format == "chat":
            return TokenBatch(
                rows.tokens, rows.marks[:, 1:].copy(), None
            )  # each row is one document
        rows.marks[:, 0] = False
        return TokenBatch(rows.tokens, None, rows.marks[:, :-1].cumsum(axis=1, dtype=np.int32))
