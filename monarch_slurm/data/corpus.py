"""Finds a recipe's data on the login node, and recognises it again later."""

import hashlib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from monarch_slurm.data.arrays import Opener
from monarch_slurm.data.cutting import Rows, cutter_for
from monarch_slurm.data.gathering import Gatherer, own_tokenizer
from monarch_slurm.data.overlap import find_overlap, has_copies, without_copies
from monarch_slurm.data.parts import Part, Source
from monarch_slurm.data.paths import blaming
from monarch_slurm.data.prepared import TOKENIZER
from monarch_slurm.data.sources import Wanted, has_repeats, wanted_sources
from monarch_slurm.data.truncation import with_truncations
from monarch_slurm.data.verifying import any_changed, stored_checksums, with_checksums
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
        with blaming("data"):
            by_excerpts = _fingerprints(found, partial(Part.excerpts, home=Path()))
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


def find_corpus(
    recipe: Recipe,
    scratch: Path,
    tokenizer: str | None,
    earlier: Corpus | None = None,
    home: Path = Path(),
) -> Corpus:
    """Checks the data. What it writes under `scratch` belongs in the run directory.

    `earlier` is the corpus of a run that resumes, and `home` holds the files written for it.
    """
    key, earlier = "data.mixture" if recipe.data.mixture else "data.files", earlier or Corpus()
    wanted, later = wanted_sources(recipe, key, earlier.allows_repeats)
    files = [path for source in wanted for path in source.paths]
    with blaming(key):  # a source that a phase adds must not change the tokenizer
        first_files = [path for source in wanted if source.share for path in source.paths]
        tokenizer = tokenizer or own_tokenizer(first_files)
    template = recipe.data.chat_template
    if template and not tokenizer:
        raise InputError("data.chat_template needs a tokenizer. Set data.tokenizer.")
    chosen = find_tokenizer("data.tokenizer", tokenizer, template) if tokenizer else None
    vocabulary = _vocabulary(recipe, chosen)
    identity = chosen.fingerprint(recipe.data.format) if chosen else None
    folders = [home / part.path for part in earlier.parts if not Path(part.path).is_absolute()]
    texts = {(Path(part.path).name, part.length) for part in earlier.parts if part.kind == "bytes"}
    gatherer = Gatherer(recipe.data.format, chosen, scratch, folders, texts)
    sources, known = [], stored_checksums(earlier.parts, home)
    with blaming(key):
        gatherer.require_small(files)
    for source in wanted:
        with blaming(source.key):
            parts = with_checksums(gatherer.parts(source.paths), scratch, known)
        sources.append(Source(source.name, source.share, parts))
    allows_repeats = earlier.allows_repeats and _warn_of_repeats(key, wanted, sources, scratch)
    if not allows_repeats:
        sources = _without_repeats(sources, scratch)
    if recipe.data.format == "chat":
        sources = with_truncations(sources, earlier.sources, recipe.model.seq_len, scratch, home)
    for found in sources:
        _try_samples(recipe, found, vocabulary, scratch)
    if isinstance(chosen, HubTokenizer):
        chosen.save(scratch / TOKENIZER)
    corpus = Corpus(
        files,
        sources,
        tokenizer=identity,
        vocab_size=chosen.size if chosen else None,
        mixtures=[Mixture(step, shares, "") for step, shares in later.items()],
        allows_repeats=allows_repeats,
    )
    return corpus.with_fingerprints(_fingerprints(corpus, _digests))


def has_changed(corpus: Corpus, home: Path) -> bool:
    """Whether the stored tokens are no longer those that were found. Unreadable ones raise."""
    with blaming("data"):
        if corpus.has_checksums:
            return any_changed(corpus.parts, home)
        return _fingerprints(corpus, partial(Part.excerpts, home=home)) != corpus.fingerprints


def _warn_of_repeats(key: str, wanted: list[Wanted], sources: list[Source], home: Path) -> bool:
    """Returns whether a run that release 0.2.0 began reaches some data twice."""
    if not (has_repeats(wanted) or any(map(has_copies, sources)) or find_overlap(sources, home)):
        return False
    print(
        f"warning: {key} reaches some data twice, so held-out text may be trained on. "
        "The run goes on as it began.",
        file=sys.stderr,
    )
    return True


def _without_repeats(sources: list[Source], home: Path) -> list[Source]:
    sources = [*map(without_copies, sources)]
    if overlap := find_overlap(sources, home):
        raise InputError(
            f"{overlap}: they are copies, or were prepared from the same files. Samples would "
            "repeat and held-out text be trained on. Give each file to only one of them."
        )
    return sources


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


def _digests(part: Part) -> list[bytes]:
    return [file.digest.encode() for file in part.files]


def _fingerprints(corpus: Corpus, describe: Callable[[Part], Iterable[bytes]]) -> list[str]:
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


def _try_samples(recipe: Recipe, source: Source, vocabulary: int, home: Path) -> None:
    """Too little data, or data of another vocabulary, shows here and not after the queue."""
    cutter = cutter_for(recipe, source, vocabulary, Opener(), home)
    rows = Rows(1, recipe)
    for number in range(min(_TRIED_SAMPLES, cutter.per_epoch)):
        cutter.training(rows, 0, number, "trial")
