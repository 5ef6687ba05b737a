"""The three kinds of stored tokens, behind one description and one way to read them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from monarch_slurm.data.arrays import Array, FileArray, Opener
from monarch_slurm.data.megatron import MegatronTokens, tokens_of
from monarch_slurm.data.paths import excerpts
from monarch_slurm.data.prepared import PreparedTokens, finished_manifest


class Tokens(Protocol):
    def read(self, start: int, end: int) -> Array: ...

    def document_starts(self, start: int, end: int) -> Array: ...


@dataclass(frozen=True)
class Part:
    kind: str
    """`bytes` for a text file read in place, `prepared` or `megatron`."""
    path: str
    """Absolute, or relative to the run directory."""
    length: int
    """In conversations for chat data, and else in tokens."""

    def open(self, opener: Opener, home: Path) -> Tokens:
        path = os.path.join(home, self.path)
        if self.kind == "bytes":
            return _TextBytes(opener, path, "u1", self.length)
        return (PreparedTokens if self.kind == "prepared" else MegatronTokens)(opener, path)

    def excerpts(self, home: Path) -> Iterator[bytes]:
        """What its content is recognised by."""
        path = os.path.join(home, self.path)
        if self.kind == "prepared":
            yield finished_manifest(Path(path)).content
            return
        yield from excerpts(path)
        if self.kind == "megatron":
            yield from excerpts(tokens_of(path))


@dataclass(frozen=True)
class Source:
    name: str
    """As the recipe has it, for messages."""
    share: int
    """In the first mixture. 0 for a source that a phase adds."""
    parts: list[Part]


class _TextBytes(FileArray):
    def document_starts(self, start: int, end: int) -> Array:
        return np.zeros(int(start == 0), np.int64)
