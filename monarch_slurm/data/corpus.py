"""Finds a recipe's data on the login node, and recognises it again later."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from monarch_slurm.data.parts import Part, Source
from monarch_slurm.data.paths import error_context
from monarch_slurm.data.verifying import any_changed
from monarch_slurm.rundir import known_fields


@dataclass(frozen=True)
class Mixture:
    """That of a phase."""

    step: int
    shares: list[int]
    """Of each source that the run has had by then."""
    fingerprint: str


@dataclass(frozen=True)
class Corpus:
    files: list[str] = field(default_factory=list)
    """What the recipe's paths and globs matched."""
    sources: list[Source] = field(default_factory=list)
    fingerprint: str = ""
    """Of the content, its order, the proportions and the tokenizer; not of names: data may move."""
    tokenizer: str | None = None
    """`bytes`, or the fingerprint of the one in the run directory."""
    vocab_size: int | None = None
    mixtures: list[Mixture] = field(default_factory=list)
    """Those of the phases, in order. The corpus's own fingerprint leaves them out."""
    allows_repeats: bool = False
    """True if release 0.2.0 began the run, and a file may count twice in it."""

    @property
    def parts(self) -> list[Part]:
        return [part for source in self.sources for part in source.parts]

    @property
    def fingerprints(self) -> list[str]:
        return [self.fingerprint, *(mixture.fingerprint for mixture in self.mixtures)]

    @property
    def has_checksums(self) -> bool:
        """False if release 0.2.0 stored it. Its fingerprints then cover only excerpts."""
        return all(part.files for part in self.parts)

    def comparable_to(self, found: "Corpus") -> "Corpus":
        """Returns it with fingerprints that equal those of `found` where the data is the same."""
        if self.has_checksums:
            return self
        with error_context("data"):
            by_excerpts = fingerprints_of(found, partial(Part.excerpts, home=Path()))
        renamed = dict(zip(by_excerpts, found.fingerprints, strict=True))
        return self.with_fingerprints([renamed.get(each, each) for each in self.fingerprints])

    def with_fingerprints(self, fingerprints: list[str]) -> "Corpus":
        pairs = zip(self.mixtures, fingerprints[1:], strict=True)
        mixtures = [replace(mixture, fingerprint=each) for mixture, each in pairs]
        return replace(self, fingerprint=fingerprints[0], mixtures=mixtures)

    @property
    def has_tokenizer(self) -> bool:
        return self.tokenizer is not None

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Corpus":
        sources = [*map(Source.from_dict, values.get("sources", []))]
        mixtures = [Mixture(**mixture) for mixture in values.get("mixtures", [])]
        values = {"allows_repeats": True, **values}
        return cls(**{**known_fields(cls, values), "sources": sources, "mixtures": mixtures})


def corpus_has_changed(corpus: Corpus, home: Path) -> bool:
    """Whether the stored tokens are no longer those that were found. Unreadable ones raise."""
    with error_context("data"):
        if corpus.has_checksums:
            return any_changed(corpus.parts, home)
        return fingerprints_of(corpus, partial(Part.excerpts, home=home)) != corpus.fingerprints


def fingerprints_of(corpus: Corpus, describe: Callable[[Part], Iterable[bytes]]) -> list[str]:
    """Of the first mixture, and of each later one. None depends on those that follow it."""
    digests = []
    for source in corpus.sources:
        digest = hashlib.sha256()
        for part in source.parts:
            for piece in describe(part):
                digest.update(piece)
        digests.append(digest.hexdigest())
    first = [source.share for source in corpus.sources if source.share]
    mixtures = [first, *(mixture.shares for mixture in corpus.mixtures)]
    contents = ((list(zip(shares, digests, strict=False)), corpus.tokenizer) for shares in mixtures)
    return [hashlib.sha256(repr(content).encode()).hexdigest() for content in contents]
