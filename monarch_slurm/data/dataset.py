"""Reads training and validation samples. A sample depends only on its number and the seed."""

import abc
import bisect
import itertools
import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from monarch_slurm.data import sampler, token_files
from monarch_slurm.data.corpus import Corpus, Source
from monarch_slurm.data.packing import PackingTable
from monarch_slurm.data.token_files import REPLY_BIT, Array, CheckedReader, FileArray
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.phases import mixture_starts
from monarch_slurm.recipe.schema import Recipe


class Sample(NamedTuple):
    """One row of a batch."""

    tokens: Array
    """`seq_len + 1` tokens."""
    marks: Array
    """A mark on each token that starts a document or, for chat, is a target in a reply."""
    lengths: Sequence[int] = ()
    """For chat, the length of each conversation. Padding follows the last."""


class SourceDataset(abc.ABC):
    """Cuts one source into samples, and holds out its end for validation.

    With `is_validation`, the source is `data.validation_files`, and all of it is held out.
    """

    per_epoch: int
    held_out_samples: int

    def __init__(
        self,
        recipe: Recipe,
        source: Source,
        vocabulary: int,
        reader: CheckedReader,
        home: Path,
        *,
        is_validation: bool = False,
    ) -> None:
        self._source = source
        self._vocabulary = vocabulary
        self._home = home
        self._seq_len = recipe.model.seq_len
        self._marks_documents = recipe.data.mask_documents
        self._bounds = [0, *itertools.accumulate(part.length for part in source.parts)]
        self._part = cache(lambda index: source.parts[index].open(reader, home))
        self._divide(1 if is_validation else recipe.data.held_out_fraction, reader)

    def training(self, number: int, seed: str) -> Sample:
        """Reads this source's training sample `number`. Each epoch is shuffled anew."""
        epoch, place = divmod(number, self.per_epoch)
        key = f"{seed}/{epoch}"
        return self._sample(sampler.shuffled_index(place, self.per_epoch, key), key)

    @abc.abstractmethod
    def validation(self, index: int) -> Sample:
        """Reads one of the `held_out_samples`."""

    @abc.abstractmethod
    def _sample(self, place: int, key: str) -> Sample:
        """Reads the sample at this place in an unshuffled epoch. `key` seeds the epoch."""

    @abc.abstractmethod
    def _divide(self, fraction: float, reader: CheckedReader) -> None:
        """Sets `per_epoch` and `held_out_samples`, or refuses a source that is too small."""

    def _known(self, tokens: Array, index: int) -> Array:
        """Refuses token ids outside the vocabulary, as the GPU's error would not name the file."""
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

    def _divide(self, fraction: float, reader: CheckedReader) -> None:
        total = self._bounds[-1]
        if fraction == 1 and total <= self._seq_len:
            raise InputError(
                f"{self._source.name} holds {total} tokens, which is too few for one sample of "
                f"model.seq_len ({self._seq_len}) + 1. Add data, or lower model.seq_len."
            )
        held_out = max(int(total * fraction), self._seq_len + 1) if fraction else 0
        self._ring = total - held_out
        self.per_epoch = max(self._ring - 1, 0) // self._seq_len
        self.held_out_samples = max(held_out - 1, 0) // self._seq_len
        if self.per_epoch < 1 and fraction < 1:
            raise InputError(
                f"{self._source.name} holds {total} tokens, which after validation is too few for "
                f"one sample of model.seq_len ({self._seq_len}) + 1. Add data, or lower "
                "model.seq_len or data.validation_fraction."
            )

    def _sample(self, place: int, key: str) -> Sample:
        start = (sampler.stable_hash(key) + place * self._seq_len) % self._ring
        end = start + self._seq_len + 1
        return self._read((start, min(end, self._ring)), (0, end - self._ring))

    def validation(self, index: int) -> Sample:
        start = self._ring + index * self._seq_len
        return self._read((start, start + self._seq_len + 1))

    def _read(self, *spans: tuple[int, int]) -> Sample:
        pieces: list[Array] = []
        marks = np.zeros(self._seq_len + 1, bool)
        for start, end in spans:
            for index, first, last in token_files.split_range(self._bounds, start, end):
                part, shift = self._part(index), sum(map(len, pieces)) - first
                pieces.append(self._known(part.read(first, last), index))
                if self._marks_documents:
                    marks[part.document_starts(first, last) + shift] = True
        return Sample(np.concatenate(pieces, dtype=np.int64), marks)


class ChatDataset(SourceDataset):
    """Takes each conversation from its start, so that every reply has its prompt.

    A sample is one conversation, or with `data.pack` several. Held-out ones are never packed.
    A conversation is left out if `model.seq_len` cuts off all its replies.
    """

    def _divide(self, fraction: float, reader: CheckedReader) -> None:
        self._kept_before: FileArray | tuple[()] = ()
        if truncation := self._source.truncation:
            path = os.path.join(self._home, truncation.path)
            self._kept_before = FileArray(reader, path, "<u8", truncation.left_out)
        total = self._bounds[-1] - len(self._kept_before)
        self.held_out_samples = max(int(total * fraction), 1) if fraction else 0
        self.per_epoch = self.training_conversations = total - self.held_out_samples
        if self.per_epoch < 1 and fraction < 1:
            raise InputError(
                f"{self._source.name} holds one conversation with a reply within model.seq_len, "
                "which after validation is too few for one sample. Add data, or set "
                "data.validation_fraction=0."
            )
        self._table = None
        if packing := self._source.packing:
            path, self.per_epoch = os.path.join(self._home, packing.path), packing.samples
            self._table = PackingTable(reader, path, packing.samples, self.training_conversations)

    def validation(self, index: int) -> Sample:
        return self._joined([self.training_conversations + index])

    def training_lengths(self) -> Array:
        """Returns the number of tokens that each training conversation takes up in a sample."""
        most = self._seq_len + 1
        lengths = np.concatenate(
            [
                np.minimum(block, most).astype(np.min_scalar_type(most))
                for index in range(len(self._source.parts))
                for _, block in self._prepared(index).document_lengths()
            ]
        )
        if isinstance(self._kept_before, FileArray):
            kept_before = self._kept_before.read(0, len(self._kept_before)).astype(np.int64)
            lengths = np.delete(lengths, kept_before + np.arange(len(kept_before)))
        return lengths[: self.training_conversations]

    def _sample(self, place: int, key: str) -> Sample:
        return self._joined(self._table.conversations(place) if self._table else [place])

    def _joined(self, places: list[int]) -> Sample:
        """Makes a sample of the conversations at these places among those that are kept."""
        conversations = [*map(self._conversation, places)]
        lengths = [*map(len, conversations)]
        tokens = np.pad(np.concatenate(conversations), (0, self._seq_len + 1 - sum(lengths)))
        counted = tokens >= REPLY_BIT
        counted[np.cumsum(lengths[:-1], dtype=int)] = False  # No target crosses a boundary.
        return Sample(tokens % REPLY_BIT, counted, lengths)

    def _conversation(self, place: int) -> Array:
        conversation = place + bisect.bisect_right(self._kept_before, place)
        index = bisect.bisect_right(self._bounds, conversation) - 1
        number = conversation - self._bounds[index]
        tokens = self._prepared(index).document(number, self._seq_len + 1)
        self._known(tokens % REPLY_BIT, index)
        return tokens

    def _prepared(self, index: int) -> token_files.PreparedTokens:
        part = self._part(index)
        assert isinstance(part, token_files.PreparedTokens)
        return part


def source_dataset(
    recipe: Recipe,
    source: Source,
    vocabulary: int,
    reader: CheckedReader,
    home: Path,
    *,
    is_validation: bool = False,
) -> SourceDataset:
    """Opens one source as a dataset of the recipe's format."""
    kind = ChatDataset if recipe.data.format == "chat" else TextDataset
    return kind(recipe, source, vocabulary, reader, home, is_validation=is_validation)


class TokenBatch(NamedTuple):
    """A batch of samples for the language model."""

    tokens: NDArray[np.int64]
    """[n, seq_len + 1]: the inputs and, shifted by one, the targets."""
    counted: NDArray[np.bool_] | None
    """[n, seq_len]: the targets that are in the loss, or None if all are. A row may have none."""
    documents: NDArray[np.int32] | None
    """[n, seq_len]: each input's document, rising from 0 in each row, with `data.mask_documents`
    or `data.pack`. The padding of a packed row is a document of its own."""
    padding: NDArray[np.bool_] | None = None
    """[n, seq_len]: the inputs that only fill up the end of a row, or None for text."""


class TokenDataset:
    """The samples of a whole corpus, numbered from the start of the run across all mixtures."""

    def __init__(self, recipe: Recipe, corpus: Corpus, home: Path) -> None:
        self._recipe = recipe
        vocabulary, reader = recipe.model.vocab_size or corpus.vocab_size or 0, CheckedReader()
        self._sources = [
            source_dataset(recipe, source, vocabulary, reader, home) for source in corpus.sources
        ]
        # The sources of the first mixture are first in the list.
        self._shares = [source.share for source in corpus.sources if source.share]
        first_mixture = self._sources[: len(self._shares)]
        self.per_epoch = sum(source.per_epoch for source in first_mixture)
        """The number of training samples in `data.files`, or in all sources of `data.mixture`."""
        self.fill = sum(each.share * each.fill for each in corpus.sources) / sum(self._shares)
        """The fraction of their tokens that are not padding, as the mixture draws them."""
        self._held_out, self._held_out_shares = first_mixture, self._shares
        if files := corpus.validation:
            own = source_dataset(recipe, files, vocabulary, reader, home, is_validation=True)
            self._held_out, self._held_out_shares = [own], [1]
        held_out = sum(source.held_out_samples for source in self._held_out)
        self.validation_count = min(held_out, recipe.train.eval_samples or held_out)
        self._validated = sampler.samples_per_source(self.validation_count, self._held_out_shares)
        self._mixtures = corpus.mixtures
        self.start_mixtures_at(mixture_starts(recipe))

    def start_mixtures_at(self, starts: Mapping[int, int]) -> None:
        """Sets where later mixtures begin. `starts` maps a phase's step to its first sample."""
        mixtures = [(0, self._shares)]
        for mixture in self._mixtures:
            mixtures.append((max(starts[mixture.step], mixtures[-1][0]), mixture.shares))
        self._sampler = sampler.MixtureSampler(mixtures)

    def epochs_by_source(self, samples: int) -> list[float]:
        """Returns how often each source has been read after the run's first `samples` samples."""
        taken = self._sampler.taken_before(samples)
        return [taken[index] / source.per_epoch for index, source in enumerate(self._sources)]

    def training(self, numbers: Sequence[int]) -> TokenBatch:
        """Returns the training samples with these numbers."""
        seed, samples = self._recipe.run.seed, []
        for source, index in map(self._sampler.locate, numbers):
            key = f"{seed}+{source}" if source else str(seed)
            samples.append(self._sources[source].training(index, key))
        return self._batch(samples, is_packed=self._recipe.data.pack)

    def validation(self, numbers: Sequence[int]) -> TokenBatch:
        """Returns held-out samples, mixed by weight. Numbers must be below `validation_count`."""
        samples = []
        for number in numbers:
            source, turn = sampler.interleave(number, self._held_out_shares)
            index = turn * self._held_out[source].held_out_samples // self._validated[source]
            samples.append(self._held_out[source].validation(index))
        return self._batch(samples, is_packed=False)

    def _batch(self, samples: list[Sample], *, is_packed: bool) -> TokenBatch:
        shape = (len(samples), self._recipe.model.seq_len + 1)
        tokens = np.array([sample.tokens for sample in samples], np.int64).reshape(shape)
        marks = np.array([sample.marks for sample in samples], bool).reshape(shape)
        if self._recipe.data.format == "chat":
            places = np.arange(shape[1] - 1)
            rows = [np.cumsum(sample.lengths).searchsorted(places, "right") for sample in samples]
            documents = np.array(rows, np.int32).reshape(len(samples), len(places))
            padding = documents == np.array([len(sample.lengths) for sample in samples])[:, None]
            counted = marks[:, 1:].copy()
            return TokenBatch(tokens, counted, documents if is_packed else None, padding)
        if not self._recipe.data.mask_documents:
            return TokenBatch(tokens, None, None)
        marks[:, 0] = False
        return TokenBatch(tokens, None, marks[:, :-1].cumsum(axis=1, dtype=np.int32))
