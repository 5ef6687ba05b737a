"""Samples of tokens. Which sample comes when follows from the seed and its number alone."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from monarch_slurm.data.arrays import CheckedReader
from monarch_slurm.data.corpus import Corpus
from monarch_slurm.data.cutting import BatchBuffer, source_dataset
from monarch_slurm.data.dealing import MixtureSampler
from monarch_slurm.data.shuffle import interleave, samples_per_source
from monarch_slurm.recipe.course import mixture_starts
from monarch_slurm.recipe.schema import Recipe


class TokenBatch(NamedTuple):
    tokens: NDArray[np.int64]
    """[n, seq_len + 1]: the inputs and, one place on, the targets."""
    counted: NDArray[np.bool_] | None
    """[n, seq_len]: the targets that are in the loss, or None if all are. A row may have none."""
    documents: NDArray[np.int32] | None
    """[n, seq_len]: each input's document, rising from 0 in each row, with data.mask_documents."""


class TokenDataset:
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
        """By the step of its phase, the number of each later mixture's first sample."""
        mixtures = [(0, self._shares)]
        for mixture in self._mixtures:
            mixtures.append((max(starts[mixture.step], mixtures[-1][0]), mixture.shares))
        self._dealer = MixtureSampler(mixtures)

    def training(self, numbers: Sequence[int]) -> TokenBatch:
        """The samples with these numbers, counted from the start of the run."""
        rows, seed = BatchBuffer(len(numbers), self._recipe), self._recipe.run.seed
        for row, number in enumerate(numbers):
            source, turn = self._dealer.deal(number)
            key = f"{seed}+{source}" if source else str(seed)
            self._cutters[source].training(rows, row, turn, key)
        return self._batch(rows)

    def validation(self, numbers: Sequence[int]) -> TokenBatch:
        """Samples below `validation_count`: by weight, and evenly over each held-out part."""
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
