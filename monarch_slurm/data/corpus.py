"""Describes a run's data as `recipe.json` stores it, and checks later that it has not changed.

A corpus has one source for each entry of its mixtures. A source is a sequence of parts, each of
which is a text file, a prepared folder or a Megatron pair.
"""

import contextlib
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from monarch_slurm.data import checksums, token_files
from monarch_slurm.data.checksums import Checksums, checksums_of
from monarch_slurm.data.paths import error_context, excerpts
from monarch_slurm.data.token_files import CheckedReader, MegatronTokens, PreparedTokens, TextBytes
from monarch_slurm.rundir import known_fields

_TABLES = "checksums"
_REREAD_BYTES = 256 * 2**20
"""The most data that a starting job reads to detect changes. Workers check the rest as they go."""


@dataclass(frozen=True)
class CheckedFile:
    """One of a part's files, with the size and checksums that it had at launch."""

    path: str
    size: int
    digest: str
    offset: int
    """The offset of its checksums in the part's table."""
    stamp: str = field(compare=False)


@dataclass(frozen=True)
class Part:
    """One stretch of a source's tokens, stored in a single format."""

    kind: str
    """`bytes` for a text file read in place, `prepared` or `megatron`."""
    path: str
    """The path, which is either absolute or relative to the run's inputs."""
    length: int
    """The number of conversations for chat data, and otherwise the number of tokens."""
    content: str = ""
    """For a prepared folder, the counts and checksums in its manifest."""
    table: str = ""
    """The relative path of the file that holds the checksums of `files`."""
    files: list[CheckedFile] = field(default_factory=list)
    """The part's files and their checksums. The list is empty if release 0.2.0 stored the part."""

    def open(self, reader: CheckedReader, home: Path) -> token_files.Tokens:
        """Opens the tokens. Every read from them is checked against the launch's checksums."""
        path, table = os.path.join(home, self.path), os.path.join(home, self.table)
        for file in self.files:
            location = token_files.ChecksumLocation(file.size, table, file.offset)
            reader.expected[os.path.join(home, file.path)] = location
        if self.kind == "bytes":
            return TextBytes(reader, path, "u1", self.length)
        if self.kind == "megatron":
            return MegatronTokens(reader, path)
        tokens = PreparedTokens(reader, path)
        if self.content and self.content != tokens.manifest.content.decode():
            raise token_files.changed_error(path)
        return tokens

    def digests(self) -> tuple[bytes, ...]:
        """Identifies the part's content, by the digest of each of its files."""
        return tuple(file.digest.encode() for file in self.files)

    def excerpts(self, home: Path) -> Iterator[bytes]:
        """Yields the bytes by which release 0.2.0 recognised this part's content."""
        path = os.path.join(home, self.path)
        if self.kind == "prepared":
            yield self.content.encode() or token_files.finished_manifest(Path(path)).content
            return
        yield from excerpts(path)
        if self.kind == "megatron":
            yield from excerpts(token_files.megatron_bin_path(path))


@dataclass(frozen=True)
class Truncation:
    """What `model.seq_len` cuts off from the conversations of a source."""

    path: str
    """A file that gives, for each omitted conversation, the number of kept ones before it."""
    crc: int
    left_out: int
    """How many conversations lose all their replies."""
    shortened: int
    """How many others lose a part of their replies."""


@dataclass(frozen=True)
class Packing:
    """How `data.pack` has grouped the training conversations of a source into samples."""

    path: str
    """The file that holds the `PackingTable`."""
    crc: int
    samples: int


@dataclass(frozen=True)
class Source:
    """One entry of a mixture, or all of `data.files`. It has its own epochs and held-out end."""

    name: str
    """The recipe's key and pattern, for messages."""
    share: int
    """The source's integer weight in the first mixture, or 0 if a later phase adds it."""
    parts: list[Part]
    truncation: Truncation | None = None
    """None for text, and for a chat source that release 0.2.0 began to train on."""
    packing: Packing | None = None
    fill: float = 1.0
    """The fraction of the training samples' tokens that are not padding."""

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Source":
        truncation = Truncation(**values["truncation"]) if values.get("truncation") else None
        fill = values.get("fill", 1.0)
        packing = Packing(**values["packing"]) if values.get("packing") else None
        parts = [
            Part(**{**part, "files": [CheckedFile(**each) for each in part.get("files", [])]})
            for part in values["parts"]
        ]
        return cls(values["name"], values["share"], parts, truncation, packing, fill)


@dataclass(frozen=True)
class Mixture:
    """The mixture that a phase sets, from its step on."""

    step: int
    shares: list[int]
    """The integer weight of each source that this phase or an earlier one has named."""
    fingerprint: str


@dataclass(frozen=True)
class Corpus:
    """All of a run's data, and the fingerprints that a resumed run must match."""

    files: list[str] = field(default_factory=list)
    """The paths that the recipe's paths and globs matched."""
    sources: list[Source] = field(default_factory=list)
    fingerprint: str = ""
    """A hash of the content, order, weights and tokenizer. It omits paths, since data may move."""
    tokenizer: str | None = None
    """Either `bytes`, or the fingerprint of the tokenizer in the run directory."""
    vocab_size: int | None = None
    mixtures: list[Mixture] = field(default_factory=list)
    """The mixtures of the phases, in order. The corpus's own fingerprint leaves them out."""
    allows_repeats: bool = False
    """True if release 0.2.0 began the run, and a file may count twice in it."""
    validation: Source | None = None
    """All of `data.validation_files`. No fingerprint covers it, so a resume may change it."""

    @property
    def parts(self) -> list[Part]:
        sources = [*self.sources, self.validation] if self.validation else self.sources
        return [part for source in sources for part in source.parts]

    @property
    def fingerprints(self) -> list[str]:
        return [self.fingerprint, *(mixture.fingerprint for mixture in self.mixtures)]

    @property
    def has_checksums(self) -> bool:
        """False for a corpus of release 0.2.0, whose fingerprints cover only excerpts of files."""
        return all(part.files for part in self.parts)

    def comparable_to(self, found: "Corpus") -> "Corpus":
        """Returns this corpus with fingerprints that equal `found`'s where the data is equal.

        Only a corpus of release 0.2.0 needs that, because its fingerprints cover excerpts.
        """
        if self.has_checksums:
            return self
        with error_context("data"):
            by_excerpts = found.fingerprints_by(partial(Part.excerpts, home=Path()))
        renamed = dict(zip(by_excerpts, found.fingerprints, strict=True))
        return self.with_fingerprints([renamed.get(each, each) for each in self.fingerprints])

    def fingerprints_by(self, describe: Callable[[Part], Iterable[bytes]]) -> list[str]:
        """Computes each mixture's fingerprint, which does not depend on the mixtures after it."""
        digests = []
        for source in self.sources:
            digest = hashlib.sha256()
            for piece in itertools.chain.from_iterable(map(describe, source.parts)):
                digest.update(piece)
            digests.append(digest.hexdigest())
        first = [source.share for source in self.sources if source.share]
        mixtures = [first, *(mixture.shares for mixture in self.mixtures)]
        contents = (([*zip(shares, digests, strict=False)], self.tokenizer) for shares in mixtures)
        return [hashlib.sha256(repr(content).encode()).hexdigest() for content in contents]

    def stored_checksums(self, home: Path) -> dict[str, Checksums]:
        """Returns the launch's checksums by path, without any that are lost or damaged."""
        checksums.require_known_formats({home / part.table for part in self.parts if part.table})
        found, read_table = {}, cache(Path.read_bytes)
        for part in self.parts:
            with contextlib.suppress(OSError):
                for file in part.files:
                    count = math.ceil(file.size / checksums.BLOCK_BYTES) + 1
                    table = read_table(home / part.table)[file.offset : file.offset + 4 * count]
                    stored = Checksums(file.size, file.stamp, table)
                    if stored.digest == file.digest:
                        found[file.path] = stored
        return found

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
        validation = Source.from_dict(values["validation"]) if values.get("validation") else None
        values = {"allows_repeats": True, **values, "validation": validation}
        return cls(**{**known_fields(cls, values), "sources": sources, "mixtures": mixtures})


def with_checksums(parts: list[Part], scratch: Path, known: Mapping[str, Checksums]) -> list[Part]:
    """Returns the parts with `files` filled in, and writes their checksum table to `scratch`."""
    paths = [_files_of(part, scratch) for part in parts]
    absolute = {path: os.path.join(scratch, path) for group in paths for path in group}
    found = dict(zip(absolute, checksums_of([*absolute.values()], known), strict=True))
    files, offset = {}, len(checksums.TABLE_HEADER)
    for path, sums in found.items():
        stamp = sums.stamp if os.path.isabs(path) else ""
        files[path] = CheckedFile(path, sums.size, sums.digest, offset, stamp)
        offset += len(sums.table)
    for part, group in zip(parts, paths, strict=True):
        if part.kind == "prepared":
            manifest = token_files.PreparedManifest.read(scratch / part.path)
            token_files.require_intact(part.path, manifest, [found[path] for path in group])
    content = checksums.TABLE_HEADER + b"".join(sums.table for sums in found.values())
    table = f"{_TABLES}/{hashlib.sha256(content).hexdigest()[:16]}.crc"
    (scratch / _TABLES).mkdir(parents=True, exist_ok=True)
    (scratch / table).write_bytes(content)
    return [
        replace(part, table=table, files=[files[path] for path in group])
        for part, group in zip(parts, paths, strict=True)
    ]


def corpus_has_changed(corpus: Corpus, home: Path) -> bool:
    """Compares all sizes, and the content of files that may have been written since the launch."""
    with error_context("data"):
        if not corpus.has_checksums:
            return corpus.fingerprints_by(partial(Part.excerpts, home=home)) != corpus.fingerprints
        checksums.require_known_formats({home / part.table for part in corpus.parts})
        suspects, room = {}, _REREAD_BYTES
        for file in (file for part in corpus.parts for file in part.files):
            path = os.path.join(home, file.path)
            status = os.stat(path)
            if status.st_size != file.size:
                return True
            if checksums.stamp_of(status) != file.stamp and file.size <= room:
                suspects[path], room = file.digest, room - file.size
        return [found.digest for found in checksums_of([*suspects])] != [*suspects.values()]


def _files_of(part: Part, home: Path) -> list[str]:
    if part.kind == "prepared":
        names = token_files.PreparedManifest.read(home / part.path).file_sizes()
        return [f"{part.path}/{name}" for name in names]
    if part.kind == "megatron":
        return [part.path, token_files.megatron_bin_path(part.path)]
    return [part.path]
