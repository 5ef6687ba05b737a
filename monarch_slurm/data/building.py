"""Finds and checks a recipe's data at launch."""

import sys
from pathlib import Path

from monarch_slurm.data.arrays import CheckedReader
from monarch_slurm.data.corpus import Corpus, Mixture, fingerprints_of
from monarch_slurm.data.cutting import BatchBuffer, source_dataset
from monarch_slurm.data.gathering import PartBuilder, default_tokenizer
from monarch_slurm.data.overlap import find_overlap, has_copies, without_copies
from monarch_slurm.data.parts import Part, Source
from monarch_slurm.data.paths import error_context
from monarch_slurm.data.prepared import TOKENIZER_DIR
from monarch_slurm.data.sources import SourceFiles, has_repeats, resolve_sources
from monarch_slurm.data.truncation import with_truncations
from monarch_slurm.data.verifying import stored_checksums, with_checksums
from monarch_slurm.data.vocabulary import HubTokenizer, Tokenizer, find_tokenizer
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe

_TRIED_SAMPLES = 64


def build_corpus(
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
    wanted, later = resolve_sources(recipe, key, earlier.allows_repeats)
    files = [path for source in wanted for path in source.paths]
    with error_context(key):  # a source that a phase adds must not change the tokenizer
        first_files = [path for source in wanted if source.share for path in source.paths]
        tokenizer = tokenizer or default_tokenizer(first_files)
    template = recipe.data.chat_template
    if template and not tokenizer:
        raise InputError("data.chat_template needs a tokenizer. Set data.tokenizer.")
    chosen = find_tokenizer("data.tokenizer", tokenizer, template) if tokenizer else None
    vocabulary = _vocabulary(recipe, chosen)
    identity = chosen.fingerprint(recipe.data.format) if chosen else None
    folders = [home / part.path for part in earlier.parts if not Path(part.path).is_absolute()]
    texts = {(Path(part.path).name, part.length) for part in earlier.parts if part.kind == "bytes"}
    gatherer = PartBuilder(recipe.data.format, chosen, scratch, folders, texts)
    sources, known = [], stored_checksums(earlier.parts, home)
    with error_context(key):
        gatherer.require_small(files)
    for source in wanted:
        with error_context(source.key):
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
        chosen.save(scratch / TOKENIZER_DIR)
    corpus = Corpus(
        files,
        sources,
        tokenizer=identity,
        vocab_size=chosen.size if chosen else None,
        mixtures=[Mixture(step, shares, "") for step, shares in later.items()],
        allows_repeats=allows_repeats,
    )
    return corpus.with_fingerprints(fingerprints_of(corpus, _digests))


def _warn_of_repeats(
    key: str, wanted: list[SourceFiles], sources: list[Source], home: Path
) -> bool:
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


def _try_samples(recipe: Recipe, source: Source, vocabulary: int, home: Path) -> None:
    """Too little data, or data of another vocabulary, shows here and not after the queue."""
    cutter = source_dataset(recipe, source, vocabulary, CheckedReader(), home)
    rows = BatchBuffer(1, recipe)
    for number in range(min(_TRIED_SAMPLES, cutter.per_epoch)):
        cutter.training(rows, 0, number, "trial")
