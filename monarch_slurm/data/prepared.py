"""The layout of a prepared folder, and how its tokens are read."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from monarch_slurm.data.arrays import Array, CheckedReader, FileArray, split_range
from monarch_slurm.data.checksums import Checksums, joined_crc
from monarch_slurm.errors import InputError
from monarch_slurm.rundir import known_fields, read_json, write_json

MANIFEST_FILE = "prepared.json"
DOCUMENTS_FILE = "documents.u64"
INPUTS_FILE = "inputs.txt"
INPUT_LINE_BYTES = 50
TOKENIZER_DIR = "tokenizer"
REPLY_BIT = 1 << 31
"""Set in the tokens of a conversation that count in the loss."""

_STARTS_AT_ONCE = 2**20


@dataclass(frozen=True)
class InputPosition:
    """How far the input has been read."""

    files: int = 0
    chunks: int = 0
    """Of the file after those."""
    crc: int = 0
    """Recognises all of it again."""


@dataclass(frozen=True, kw_only=True)
class PreparedManifest:
    kind: str
    """`text` or `chat`."""
    tokenizer: str
    """Its fingerprint."""
    dtype: str
    shard_tokens: int
    position: InputPosition = field(default_factory=InputPosition)
    tokens: int = 0
    documents: int = 0
    tokens_crc: int = 0
    """CRC-32 of the shards, joined."""
    documents_crc: int = 0
    finished: bool = False
    empty_records: int = 0
    bad_records: int = 0
    """Those that `--skip-bad` left out."""
    copied_files: int = 0
    """Input files that were left out because an earlier one has the same content."""
    checks_whole_inputs: bool = False
    """False in a folder of release 0.2.0, whose `position` covers only excerpts of large files.
    Such a folder has no list of its inputs, and may hold a file twice."""

    @classmethod
    def read(cls, folder: Path) -> "PreparedManifest":
        try:
            values = known_fields(cls, read_json(folder / MANIFEST_FILE))
            return cls(**{**values, "position": InputPosition(**values["position"])})
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(
                f"{folder / MANIFEST_FILE} is damaged: {error}. Prepare the data again in a new folder."
            ) from None

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST_FILE, asdict(self))

    @property
    def content(self) -> bytes:
        """Tells one content from another, whatever files it came from."""
        return repr((self.tokens, self.documents, self.tokens_crc, self.documents_crc)).encode()

    @property
    def skipped(self) -> str:
        """Says how many records and files were left out, or nothing if none were."""
        counts = {
            "empty record": self.empty_records,
            "malformed record": self.bad_records,
            "duplicate file": self.copied_files,
        }
        return " and ".join(f"{n:,} {what}{'s' * (n > 1)}" for what, n in counts.items() if n)

    @property
    def shard_bounds(self) -> list[int]:
        return [*range(0, self.tokens, self.shard_tokens), self.tokens]

    def file_sizes(self) -> dict[str, int]:
        width, bounds = np.dtype(self.dtype).itemsize, self.shard_bounds
        shards = range(len(bounds) - 1)
        sizes = {self.shard_name(n): (bounds[n + 1] - bounds[n]) * width for n in shards}
        return {**sizes, DOCUMENTS_FILE: 8 * self.documents}

    def shard_name(self, number: int) -> str:
        return f"tokens-{number:05d}.u{8 * np.dtype(self.dtype).itemsize}"


def input_line(digest: str, size: int) -> bytes:
    """All lines are equally long, so the manifest's count of files says how many of them count."""
    return f"{digest} {size:16}\n".encode()


def read_inputs(folder: Path) -> dict[str, int]:
    """By digest, the size of each file that the folder was prepared from, if it lists them."""
    try:
        lines = (folder / INPUTS_FILE).read_text().splitlines()
        return {digest: int(size) for digest, size in map(str.split, lines)}
    except FileNotFoundError:
        return {}
    except ValueError:
        raise InputError(f"{folder / INPUTS_FILE} is damaged. Copy it again.") from None


def is_prepared(path: str | Path) -> bool:
    return os.path.isfile(os.path.join(path, MANIFEST_FILE))


def finished_manifest(folder: Path) -> PreparedManifest:
    """The manifest of a folder that is fit to train on."""
    manifest = PreparedManifest.read(folder)
    if not manifest.finished:
        raise InputError(
            f"{folder} is unfinished. Run the same `monarch-slurm data prepare` again to finish it."
        )
    for name, expected in manifest.file_sizes().items():
        if (size := os.path.getsize(os.path.join(folder, name))) != expected:
            raise InputError(
                f"{folder / name} has {size} bytes, and should have {expected}. "
                "Copy it again, or prepare the data again in a new folder."
            )
    return manifest


def require_intact(
    folder: str | Path, manifest: PreparedManifest, files: Sequence[Checksums]
) -> None:
    """`files` has the checksums of the manifest's files, in the order of `file_sizes`."""
    *shards, documents = files
    if (joined_crc(shards), documents.crc) != (manifest.tokens_crc, manifest.documents_crc):
        raise InputError(
            f"{folder} has changed since it was prepared: its files do not match the checksums in "
            f"{MANIFEST_FILE}. Copy it again, or prepare the data again in a new folder."
        )


class PreparedTokens:
    def __init__(self, opener: CheckedReader, folder: str) -> None:
        self._open = opener
        self._folder = folder
        self.manifest = PreparedManifest.read(Path(folder))
        self._bounds = self.manifest.shard_bounds
        self._starts = FileArray(
            opener, f"{folder}/{DOCUMENTS_FILE}", "<u8", self.manifest.documents
        )

    def read(self, start: int, end: int) -> Array:
        pieces = split_range(self._bounds, start, end)
        return np.concatenate([self._shard(number).read(*span) for number, *span in pieces])

    def document_starts(self, start: int, end: int) -> Array:
        return self._starts.read(*self._starts.places_of(start, end)).astype(np.int64)

    def document(self, number: int, most: int) -> Array:
        start, is_last = self._starts[number], number + 1 == len(self._starts)
        end = self.manifest.tokens if is_last else self._starts[number + 1]
        return self.read(start, min(end, start + most))

    def documents_longer_than(self, length: int) -> Iterator[tuple[int, int]]:
        """The number and the length of each."""
        count = len(self._starts)
        for first in range(0, count, _STARTS_AT_ONCE):
            last = min(first + _STARTS_AT_ONCE, count)
            end = self._starts[last] if last < count else self.manifest.tokens
            lengths = np.diff(self._starts.read(first, last).astype(np.int64), append=end)
            for place in np.flatnonzero(lengths > length):
                yield first + int(place), int(lengths[place])

    def _shard(self, number: int) -> FileArray:
        path = f"{self._folder}/{self.manifest.shard_name(number)}"
        return FileArray(self._open, path, self.manifest.dtype, self.manifest.shard_tokens)
