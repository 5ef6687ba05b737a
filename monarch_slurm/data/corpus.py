"""Finds a recipe's data on the login node, and recognises it again later."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monarch_slurm.data.arrays import recent_files
from monarch_slurm.data.cutting import Rows, cutter_for
from monarch_slurm.data.gathering import Gatherer, own_tokenizer
from monarch_slurm.data.parts import Part, Source
from monarch_slurm.data.paths import blaming
from monarch_slurm.data.prepared import TOKENIZER
from monarch_slurm.data.sources import wanted_sources
from monarch_slurm.data.vocabulary import HubTokenizer, Tokenizer, find_tokenizer
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rundir import known_fields

_TRIED_SAMPLES = 64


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

    @property
    def has_tokenizer(self) -> bool:
        return self.tokenizer is not None

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Corpus":
        sources = [
            Source(source["name"], source["share"], [Part(**part) for part in source["parts"]])
            for source in values.get("sources", [])
        ]
        mixtures = [Mixture(**mixture) for mixture in values.get("mixtures", [])]
        return cls(**{**known_fields(cls, values), "sources": sources, "mixtures": mixtures})


def find_corpus(recipe: Recipe, scratch: Path, tokenizer: str | None) -> Corpus:
    """Checks the data. What it writes under `scratch` belongs in the run directory."""
    key = "data.mixture" if recipe.data.mixture else "data.files"
    wanted, later = wanted_sources(recipe, key)
    files = [path for source in wanted for path in source.paths]
    with blaming(key):  # a source that a phase adds must not change the tokenizer
        first_files = [path for source in wanted if source.share for path in source.paths]
        tokenizer = tokenizer or own_tokenizer(first_files)
    chosen = find_tokenizer("data.tokenizer", tokenizer) if tokenizer else None
    vocabulary = _vocabulary(recipe, chosen)
    identity = chosen.fingerprint(recipe.data.format) if chosen else None
    gatherer, sources = Gatherer(recipe.data.format, chosen, scratch), []
    with blaming(key):
        gatherer.require_small(files)
    for source in wanted:
        with blaming(source.key):
            sources.append(Source(source.name, source.share, gatherer.parts(source.paths)))
    with blaming(key):
        fingerprint, *others = _fingerprints(sources, [*later.values()], identity, scratch)
    for found in sources:
        _try_samples(recipe, found, vocabulary, scratch)
    if isinstance(chosen, HubTokenizer):
        chosen.save(scratch / TOKENIZER)
    mixtures = [Mixture(*each) for each in zip(later, later.values(), others, strict=True)]
    return Corpus(files, sources, fingerprint, identity, chosen.size if chosen else None, mixtures)


def has_changed(corpus: Corpus, home: Path) -> bool:
    """Whether the stored tokens are no longer those that were found. Unreadable ones raise."""
    if not corpus.sources:
        return False
    later = [mixture.shares for mixture in corpus.mixtures]
    with blaming("data"):
        found = _fingerprints(corpus.sources, later, corpus.tokenizer, home)
    return found != [corpus.fingerprint, *(mixture.fingerprint for mixture in corpus.mixtures)]


def _vocabulary(recipe: Recipe, tokenizer: Tokenizer | None) -> int:
    rows = recipe.model.vocab_size
    if tokenizer is None:
        if rows is None:
            raise InputError(
                "Megatron's files do not say which tokenizer made them. "
                "Set data.tokenizer, or model.vocab_size."
            )
        return rows
    if rows is not None and rows < tokenizer.size:
        raise InputError(
            f"The tokenizer has {tokenizer.size} tokens, and model.vocab_size is only {rows}. "
            "Use the model's own tokenizer, or set model.vocab_size=auto."
        )
    return rows or tokenizer.size


def _fingerprints(
    sources: list[Source], later: list[list[int]], tokenizer: str | None, home: Path
) -> list[str]:
    """Of the first mixture, and of each later one. None depends on those that follow it."""
    digests = []
    for source in sources:
        digest = hashlib.sha256()
        for part in source.parts:
            for excerpt in part.excerpts(home):
                digest.update(excerpt)
        digests.append(digest.hexdigest())
    first = [source.share for source in sources if source.share]
    contents = (list(zip(shares, digests, strict=False)) for shares in (first, *later))
    return [hashlib.sha256(repr((each, tokenizer)).encode()).hexdigest() for each in contents]


def _try_samples(recipe: Recipe, source: Source, vocabulary: int, home: Path) -> None:
    """Too little data, or data of another vocabulary, shows here and not after the queue."""
    cutter = cutter_for(recipe, source, vocabulary, recent_files(), home)
    rows = Rows(1, recipe)
    has_reply = False
    for number in range(min(_TRIED_SAMPLES, cutter.per_epoch)):
        cutter.training(rows, 0, number, "trial")
        has_reply |= rows.marks is not None and bool(rows.marks.any())
    if recipe.data.format == "chat" and not has_reply:
        raise InputError(
            f"{source.name}: in the conversations tried, no reply starts within model.seq_len "
            f"({recipe.model.seq_len}) tokens, so there is nothing to learn. Raise model.seq_len."
        )
