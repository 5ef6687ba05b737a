"""The three kinds of stored tokens, behind one description and one way to read them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from monarch_slurm.data.arrays import (
    Array,
    CheckedReader,
    ChecksumLocation,
    FileArray,
    changed_error,
)
from monarch_slurm.data.megatron import MegatronTokens, megatron_bin_path
from monarch_slurm.data.paths import excerpts
from monarch_slurm.data.prepared import PreparedTokens, finished_manifest


class Tokens(Protocol):
    def read(self, start: int, end: int) -> Array: ...

    def document_starts(self, start: int, end: int) -> Array: ...


@dataclass(frozen=True)
class CheckedFile:
    """One of a part's files, as the launch found it."""

    path: str
    size: int
    digest: str
    offset: int
    """Where its checksums start in the part's table."""
    stamp: str = field(compare=False)


@dataclass(frozen=True)
class Part:
    kind: str
    """`bytes` for a text file read in place, `prepared` or `megatron`."""
    path: str
    """Absolute, or relative to the run directory."""
    length: int
    """In conversations for chat data, and else in tokens."""
    content: str = ""
    """For a prepared folder, the counts and checksums in its manifest."""
    table: str = ""
    """The file with the checksums of `files`, relative to the run directory."""
    files: list[CheckedFile] = field(default_factory=list)
    """Release 0.2.0 stored none."""

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Part":
        return cls(**{**values, "files": [CheckedFile(**each) for each in values.get("files", [])]})

    def open(self, opener: CheckedReader, home: Path) -> Tokens:
        """Whatever is read from the result is checked against the launch's checksums."""
        path, table = os.path.join(home, self.path), os.path.join(home, self.table)
        for file in self.files:
            opener.expected[os.path.join(home, file.path)] = ChecksumLocation(
                file.size, table, file.offset
            )
        if self.kind == "bytes":
            return _TextBytes(opener, path, "u1", self.length)
        if self.kind == "megatron":
            return MegatronTokens(opener, path)
        tokens = PreparedTokens(opener, path)
        if self.content and self.content != tokens.manifest.content.decode():
            raise changed_error(path)
        return tokens

    def excerpts(self, home: Path) -> Iterator[bytes]:
        """What release 0.2.0 recognised its content by."""
        path = os.path.join(home, self.path)
        if self.kind == "prepared":
            yield self.content.encode() or finished_manifest(Path(path)).content
            return
        yield from excerpts(path)
        if self.kind == "megatron":
            yield from excerpts(megatron_bin_path(path))


@dataclass(frozen=True)
class Truncation:
    """What `model.seq_len` cuts off from the conversations of a source."""

    path: str
    """A file in the run directory. For each conversation that is left out, in order, it holds how
    many of those before it are kept."""
    crc: int
    left_out: int
    """How many conversations lose all their replies."""
    shortened: int
    """How many others lose a part of their replies."""


@dataclass(frozen=True)
class Source:
    name: str
    """As the recipe has it, for messages."""
    share: int
    """In the first mixture. 0 for a source that a phase adds."""
    parts: list[Part]
    truncation: Truncation | None = None
    """None for text, and for a chat source that release 0.2.0 began to train on."""

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Source":
        truncation = Truncation(**found) if (found := values.get("truncation")) else None
        parts = [*map(Part.from_dict, values["parts"])]
        return cls(values["name"], values["share"], parts, truncation)


class _TextBytes(FileArray):
    def document_starts(self, start: int, end: int) -> Array:
        return np.zeros(int(start == 0), np.int64)
