"""Builds a run's `Corpus` at launch, so that bad data is refused before the job is queued.

It also finds conversations whose replies `model.seq_len` cuts off, and data that occurs twice.
Each source holds out its own end, so duplicate data would put validation text into training.
"""

import hashlib
import sys
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from monarch_slurm.data import packing, token_files
from monarch_slurm.data.corpus import (
    Corpus,
    Mixture,
    Packing,
    Part,
    Source,
    Truncation,
    with_checksums,
)
from monarch_slurm.data.dataset import ChatDataset, source_dataset
from monarch_slurm.data.paths import error_context
from monarch_slurm.data.sources import (
    PartBuilder,
    SourcePaths,
    default_tokenizer,
    resolve_sources,
    resolve_validation,
)
from monarch_slurm.data.token_files import REPLY_BIT, TOKENIZER_DIR, CheckedReader
from monarch_slurm.data.tokenizer import (
    HubTokenizer,
    Tokenizer,
    find_tokenizer,
    has_other_tool_template,
)
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import Recipe

# Unrelated collections often share a few small files, such as a licence.
_TOLERATED_BYTES = 2**20
_TOLERATED_SHARE = 0.01
_TRUNCATED_DIR = "truncated"
_PACKED_DIR = "packed"
_TRIED_SAMPLES = 64


def build_corpus(
    recipe: Recipe,
    scratch: Path,
    tokenizer: str | None,
    earlier: Corpus | None = None,
    home: Path = Path(),
) -> Corpus:
    """Finds, tokenizes and checks the data. The caller moves the files in `scratch` into the run.

    On a resume, `earlier` is the previous launch's corpus, and `home` holds that launch's files.
    """
    key, earlier = "data.mixture" if recipe.data.mixture else "data.files", earlier or Corpus()
    wanted, later = resolve_sources(recipe, key, earlier.allows_repeats)
    held_out = resolve_validation(recipe, wanted)
    files = [path for source in (*wanted, held_out) if source for path in source.paths]
    with error_context(key):  # A source that a phase adds must not change the tokenizer.
        first_files = [path for source in wanted if source.share for path in source.paths]
        tokenizer = tokenizer or default_tokenizer(first_files)
    template = recipe.data.chat_template
    if template and not tokenizer:
        raise InputError("data.chat_template needs a tokenizer. Set data.tokenizer.")
    chosen = find_tokenizer("data.tokenizer", tokenizer, template) if tokenizer else None
    vocabulary = _vocabulary(recipe, chosen)
    identity = chosen.fingerprint(recipe.data.format) if chosen else None
    if chosen and recipe.data.format == "chat" and identity == earlier.tokenizer:
        _require_same_tool_template(chosen, earlier, home)
    builder = _part_builder(recipe, chosen, scratch, earlier, home)
    known = earlier.stored_checksums(home)
    with error_context(f"{key} and {held_out.key}" if held_out else key):
        builder.require_small(files)

    def built(source: SourcePaths) -> Source:
        with error_context(source.key):
            parts = with_checksums(builder.parts(source.paths), scratch, known)
        return Source(source.name, source.share, parts)

    sources = [*map(built, wanted)]
    allows_repeats = earlier.allows_repeats and _has_repeats(wanted, sources, scratch)
    if allows_repeats:
        risk = f"{key} reaches some data twice, so held-out text may be trained on"
        print(f"warning: {risk}. The run goes on as it began.", file=sys.stderr)
    else:
        sources = [*map(_without_copies, sources)]
        if overlap := _find_overlap(sources, scratch):
            raise InputError(
                f"{overlap}: they are copies, or were prepared from the same files. Samples would "
                "repeat and held-out text be trained on. Give each file to only one of them."
            )
    if recipe.data.format == "chat":
        sources = _with_truncations(sources, earlier.sources, recipe.model.seq_len, scratch, home)
        if recipe.data.pack:
            sources = [_packed(recipe, source, earlier, scratch, home) for source in sources]
        sources = [_with_fill(recipe, source, scratch) for source in sources]
    for found in sources:  # Catch too little data or a wrong vocabulary before the job is queued.
        dataset = source_dataset(recipe, found, vocabulary, CheckedReader(), scratch)
        for number in range(min(_TRIED_SAMPLES, dataset.per_epoch)):
            dataset.training(number, "trial")
    validation = _without_copies(built(held_out)) if held_out else None
    if validation and recipe.data.format == "chat":
        before = [earlier.validation] if earlier.validation else []
        (validation,) = _with_truncations([validation], before, recipe.model.seq_len, scratch, home)
    if validation:
        _check_validation(recipe, validation, sources, vocabulary, scratch)
    if isinstance(chosen, HubTokenizer):
        chosen.save(scratch / TOKENIZER_DIR)
    corpus = Corpus(
        files,
        sources,
        tokenizer=identity,
        vocab_size=chosen.size if chosen else None,
        mixtures=[Mixture(step, shares, "") for step, shares in later.items()],
        allows_repeats=allows_repeats,
        validation=validation,
    )
    return corpus.with_fingerprints(corpus.fingerprints_by(Part.digests))


def _part_builder(
    recipe: Recipe, tokenizer: Tokenizer | None, scratch: Path, earlier: Corpus, home: Path
) -> PartBuilder:
    folders = [home / part.path for part in earlier.parts if not Path(part.path).is_absolute()]
    texts = {(Path(part.path).name, part.length) for part in earlier.parts if part.kind == "bytes"}
    contents = {part.content for part in earlier.parts}
    return PartBuilder(recipe.data.format, tokenizer, scratch, folders, texts, contents)


def _require_same_tool_template(tokenizer: Tokenizer, earlier: Corpus, home: Path) -> None:
    """Refuses a resume with another `tool_use` template. Release 0.2.0 used none at all."""
    if earlier.has_checksums and has_other_tool_template(tokenizer, home / TOKENIZER_DIR):
        raise InputError(
            "Cannot resume: the tool_use chat template is another than the run began with. Change "
            "data.tokenizer or data.chat_template back, or start a new run with another run.dir."
        )


def _check_validation(
    recipe: Recipe, validation: Source, trained: list[Source], vocabulary: int, scratch: Path
) -> None:
    """Refuses validation files that are trained on, too short or beyond the vocabulary."""
    for source in trained:
        if overlap := _find_overlap([source, validation], scratch):
            raise InputError(
                f"{overlap}: they are copies, or were prepared from the same files. Validation "
                "would use text that is trained on. Give each file to only one of them."
            )
    reader = CheckedReader()
    dataset = source_dataset(recipe, validation, vocabulary, reader, scratch, is_validation=True)
    for index in range(min(_TRIED_SAMPLES, dataset.held_out_samples)):
        dataset.validation(index)


def _has_repeats(wanted: list[SourcePaths], sources: list[Source], home: Path) -> bool:
    """True if some data occurs twice. That is allowed only in runs that release 0.2.0 began."""
    groups: list[list[Any]] = [[each for source in wanted for each in source.identities]]
    groups += [[part.digests() for part in source.parts if part.length] for source in sources]
    return any(len(set(g)) < len(g) for g in groups) or bool(_find_overlap(sources, home))


def _vocabulary(recipe: Recipe, tokenizer: Tokenizer | None) -> int:
    """Returns the number of embedding rows, and refuses a tokenizer that needs more."""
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


def _without_copies(source: Source) -> Source:
    """Leaves out each part whose files have the same content as those of an earlier part."""
    firsts: dict[tuple[bytes, ...], Part] = {}
    kept, copies = [], []
    for part in source.parts:
        content = part.digests()
        if content in firsts and part.length:
            copies.append(f"{part.path} has the same content as {firsts[content].path}")
        else:
            kept.append(firsts.setdefault(content, part) if part.length else part)
    if copies:
        others = f" So do {len(copies) - 1:,} other copies." if copies[1:] else ""
        print(f"note: {source.name}: {copies[0]}, and counts once.{others}", file=sys.stderr)
    return replace(source, parts=kept)


def _find_overlap(sources: list[Source], home: Path) -> str | None:
    """Names two parts that are copies or were prepared from the same files, or returns None."""
    owners: dict[str, tuple[int, Part]] = {}
    totals = []
    for index, source in enumerate(sources):
        contents = [_contents(part, home) for part in source.parts]
        totals.append(sum(sum(sizes.values()) for sizes in contents))
        shared: Counter[int] = Counter()
        for part, sizes in zip(source.parts, contents, strict=True):
            for digest, size in sizes.items():
                if digest not in owners:
                    owners[digest] = index, part
                    continue
                other, first = owners[digest]
                shared[other] += size
                smaller = min(totals[index], totals[other])
                if shared[other] > min(_TOLERATED_BYTES, _TOLERATED_SHARE * smaller):
                    return f"{_name(source, part)} shares data with {_name(sources[other], first)}"
    return None


def _contents(part: Part, home: Path) -> dict[str, int]:
    """Returns, by digest, the size of each file that holds the part's tokens or was their input."""
    # Index files are skipped, since different data with the same document lengths has equal ones.
    indexes = () if part.kind == "bytes" else (".idx", token_files.DOCUMENTS_FILE)
    sizes = {file.digest: file.size for file in part.files if not file.path.endswith(indexes)}
    return sizes | token_files.read_inputs(home / part.path) if part.kind == "prepared" else sizes


def _name(source: Source, part: Part) -> str:
    """Names a part in a message, omitting the internal path of one that was tokenized at launch."""
    return f"{part.path} ({source.name})" if Path(part.path).is_absolute() else source.name


def _with_truncations(
    sources: list[Source], earlier: list[Source], seq_len: int, scratch: Path, home: Path
) -> list[Source]:
    """Returns chat sources with their `truncation`, whose files it writes under `scratch`.

    On a resume, `earlier` holds the previous launch's sources. Their truncation files under `home`
    are reused if they are intact.
    """
    known = {each.truncation.path: each.truncation for each in earlier if each.truncation}
    checked = []
    for index, source in enumerate(sources):
        if index < len(earlier) and not earlier[index].truncation:
            checked.append(source)  # Release 0.2.0 omitted no conversations. Keep its data order.
            continue
        identity = repr([seq_len, *(part.content for part in source.parts)])
        path = f"{_TRUNCATED_DIR}/{hashlib.sha256(identity.encode()).hexdigest()[:16]}.u64"
        truncation = known.get(path)
        content = (home / path).read_bytes() if (home / path).exists() else None
        if not truncation or content is None or zlib.crc32(content) != truncation.crc:
            content, shortened = _find_cut_conversations(source, seq_len, scratch)
            truncation = Truncation(path, zlib.crc32(content), len(content) // 8, shortened)
        (scratch / _TRUNCATED_DIR).mkdir(exist_ok=True)
        (scratch / path).write_bytes(content)
        _report_truncation(source, truncation, seq_len)
        checked.append(replace(source, truncation=truncation))
    return checked


def _packed(recipe: Recipe, source: Source, earlier: Corpus, scratch: Path, home: Path) -> Source:
    """Returns a chat source with its `packing`, whose table it writes under `scratch`.

    On a resume, the previous launch's table under `home` is reused if it is intact.
    """
    dataset = ChatDataset(recipe, source, 0, CheckedReader(), scratch)
    count, capacity = dataset.training_conversations, recipe.model.seq_len + 1
    if count > packing.MAX_CONVERSATIONS:
        raise InputError(
            f"{source.name} has {count:,} conversations, and data.pack takes at most "
            f"{packing.MAX_CONVERSATIONS:,} in a source. Split it into a data.mixture."
        )
    identity = repr([capacity, count, *(part.content for part in source.parts)])
    path = f"{_PACKED_DIR}/{hashlib.sha256(identity.encode()).hexdigest()[:16]}.u32"
    found = {each.packing.path: each.packing for each in earlier.sources if each.packing}.get(path)
    content = (home / path).read_bytes() if (home / path).exists() else None
    if not found or content is None or zlib.crc32(content) != found.crc:
        content, samples = packing.packing_table(dataset.training_lengths(), capacity)
        found = Packing(path, zlib.crc32(content), samples)
    (scratch / _PACKED_DIR).mkdir(exist_ok=True)
    (scratch / path).write_bytes(content)
    return replace(source, packing=found)


def _with_fill(recipe: Recipe, source: Source, scratch: Path) -> Source:
    """Returns a chat source with its `fill`, and says what packing has achieved."""
    dataset = ChatDataset(recipe, source, 0, CheckedReader(), scratch)
    tokens = int(dataset.training_lengths().sum(dtype=np.int64))
    fill = tokens / (dataset.per_epoch * (recipe.model.seq_len + 1))
    if source.packing:
        print(
            f"note: {source.name}: data.pack puts {dataset.training_conversations:,} conversations "
            f"into {dataset.per_epoch:,} samples, which are {fill:.1%} full.",
            file=sys.stderr,
        )
    return replace(source, fill=fill)


def _find_cut_conversations(source: Source, seq_len: int, scratch: Path) -> tuple[bytes, int]:
    """Returns the content of a Truncation's file, and how many conversations are shortened."""
    reader, first, shortened = CheckedReader(), 0, 0
    left_out: list[int] = []
    for part in source.parts:
        tokens = part.open(reader, scratch)
        assert isinstance(tokens, token_files.PreparedTokens)
        for number, length in tokens.documents_longer_than(seq_len + 1):
            counted = tokens.document(number, length) >= REPLY_BIT
            if not counted[1 : seq_len + 1].any():
                left_out.append(first + number)
            else:
                shortened += bool(counted[seq_len + 1 :].any())
        first += part.length
    content = (np.array(left_out, np.int64) - np.arange(len(left_out))).astype("<u8").tobytes()
    return content, shortened


def _report_truncation(source: Source, truncation: Truncation, seq_len: int) -> None:
    total = sum(part.length for part in source.parts)
    if truncation.left_out == total:
        raise InputError(
            f"{source.name}: no reply starts within model.seq_len ({seq_len}) tokens, so there is "
            "nothing to learn. Raise model.seq_len."
        )
    effects = {
        "cuts off all replies of {:,}, which are left out": truncation.left_out,
        "cuts off a part of the replies of {:,}": truncation.shortened,
    }
    if found := ", and ".join(text.format(count) for text, count in effects.items() if count):
        note = f"{source.name} has {total:,} conversations. model.seq_len ({seq_len}) {found}."
        print(f"note: {note}", file=sys.stderr)
