"""Finds a recipe's data on the login node, and recognises it again later."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monarch_slurm.data.arrays import recent_files
from monarch_slurm.data.cutting import Rows, cutter_for
from monarch_slurm.data.gathering import Gatherer, expand, own_tokenizer
from monarch_slurm.data.parts import Part, Source
from monarch_slurm.data.paths import blaming
from monarch_slurm.data.prepared import TOKENIZER
from monarch_slurm.data.shuffle import whole_shares
from monarch_slurm.data.vocabulary import HubTokenizer, Tokenizer, find_tokenizer
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rundir import known_fields

_TRIED_SAMPLES = 64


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

    @property
    def has_tokenizer(self) -> bool:
        return self.tokenizer is not None

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Corpus":
        sources = [
            Source(source["name"], source["share"], [Part(**part) for part in source["parts"]])
            for source in values.get("sources", [])
        ]
        return cls(**{**known_fields(cls, values), "sources": sources})


def find_corpus(recipe: Recipe, scratch: Path, tokenizer: str | None) -> Corpus:
    """Checks the data. What it writes under `scratch` belongs in the run directory."""
    key = "data.mixture" if recipe.data.mixture else "data.files"
    wanted = _wanted_sources(recipe)
    with blaming(key):
        paths = {name: expand(patterns) for name, (patterns, _) in wanted.items()}
        files = [path for found in paths.values() for path in found]
        tokenizer = tokenizer or own_tokenizer(files)
    chosen = find_tokenizer("data.tokenizer", tokenizer) if tokenizer else None
    vocabulary = _vocabulary(recipe, chosen)
    identity = chosen.fingerprint(recipe.data.format) if chosen else None
    shares = whole_shares([weight for _, weight in wanted.values()])
    with blaming(key):
        gatherer = Gatherer(recipe.data.format, chosen, scratch)
        gatherer.require_small(files)
        sources = [
            Source(name, share, gatherer.parts(found))
            for (name, found), share in zip(paths.items(), shares, strict=True)
        ]
        fingerprint = _fingerprint(sources, identity, scratch)
    for source in sources:
        _try_samples(recipe, source, vocabulary, scratch)
    if isinstance(chosen, HubTokenizer):
        chosen.save(scratch / TOKENIZER)
    return Corpus(files, sources, fingerprint, identity, chosen.size if chosen else None)


def has_changed(corpus: Corpus, home: Path) -> bool:
    """Whether the stored tokens are no longer those that were found. Unreadable ones raise."""
    if not corpus.sources:
        return False
    with blaming("data"):
        return _fingerprint(corpus.sources, corpus.tokenizer, home) != corpus.fingerprint


def _wanted_sources(recipe: Recipe) -> dict[str, tuple[list[str], float]]:
    data = recipe.data
    if not data.mixture:
        if not data.files:
            raise InputError(
                "data.files is empty. List the text files to train on, or globs of them."
            )
        return {"data.files": (data.files, 1)}
    if data.files:
        raise InputError("data.files and data.mixture are both set. Keep one: data.files=[].")
    sources = {}
    for pattern, weight in data.mixture.items():
        if weight is None or not 0 < weight < float("inf"):
            raise InputError(
                f"data.mixture: the weight of {pattern} must be above 0, and is {weight}. "
                "To leave the source out, give it null."
            )
        sources[f"data.mixture: {pattern}"] = ([pattern], weight)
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


def _fingerprint(sources: list[Source], tokenizer: str | None, home: Path) -> str:
    digests = []
    for source in sources:
        digest = hashlib.sha256()
        for part in source.parts:
            for excerpt in part.excerpts(home):
                digest.update(excerpt)
        digests.append((source.share, digest.hexdigest()))
    return hashlib.sha256(repr((digests, tokenizer)).encode()).hexdigest()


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
