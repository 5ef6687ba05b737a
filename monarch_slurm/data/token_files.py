"""Reads tokens from disk: plain text as bytes, Megatron's `.bin` and `.idx`, and prepared folders.

Files are read with `pread`, and not mapped. A file that shrinks or a storage server that fails then
raises an error that names the file, where a mapping would kill the worker with SIGBUS.
"""

import bisect
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache, partial
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from monarch_slurm.data.checksums import BLOCK_BYTES, Checksums, checksums_of, joined_crc
from monarch_slurm.errors import InputError
from monarch_slurm.rundir import known_fields, read_json, write_json

Array: TypeAlias = NDArray[Any]

MANIFEST_FILE = "prepared.json"
DOCUMENTS_FILE = "documents.u64"
INPUTS_FILE = "inputs.txt"
INPUT_LINE_BYTES = 50
TOKENIZER_DIR = "tokenizer"
REPLY_BIT = 1 << 31
"""This bit is set in those tokens of a conversation that count in the loss."""

_STARTS_AT_ONCE = 2**20
_OPEN_FILES = 256
_CACHED_BLOCKS = 256
# A Megatron index has this header, then an int32 length and an int64 byte offset for each sequence,
# and then each document's first sequence as int64, closed by the number of sequences.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class ChecksumLocation(NamedTuple):
    """A data file's expected size, and the file and offset at which its checksums are stored."""

    size: int
    table: str
    offset: int


class CheckedReader:
    """Reads ranges of files, and verifies those in `expected`. It keeps only a few files open."""

    def __init__(self) -> None:
        self.expected: dict[str, ChecksumLocation] = {}
        self._open = lru_cache(_OPEN_FILES)(FileIO)
        # Blocks are cached because binary searches read the same ones repeatedly.
        self._block = lru_cache(_CACHED_BLOCKS)(partial(_checked_block, self._open))

    def read(self, path: str, offset: int, size: int) -> bytes:
        if not (expected := self.expected.get(path)):
            return _read(self._open(path), offset, size)
        if offset + size > expected.size:
            raise changed_error(path)
        first, skipped = divmod(offset, BLOCK_BYTES)
        numbers = range(first, (offset + size - 1) // BLOCK_BYTES + 1)
        return b"".join(self._block(path, expected, n) for n in numbers)[skipped : skipped + size]


def _checked_block(
    open_file: Callable[[str], FileIO], path: str, expected: ChecksumLocation, number: int
) -> bytes:
    start = number * BLOCK_BYTES
    block = _read(open_file(path), start, min(BLOCK_BYTES, expected.size - start))
    crc = _read(open_file(expected.table), expected.offset + 4 * number, 4)
    if zlib.crc32(block) != int.from_bytes(crc, "little"):
        raise changed_error(path)
    return block


def _read(file: FileIO, offset: int, size: int) -> bytes:
    content = b""
    while len(content) < size:
        more = os.pread(file.fileno(), size - len(content), offset + len(content))
        if not more:
            raise OSError(f"{file.name} has shrunk since the run began")
        content += more
    return content


def changed_error(path: str) -> InputError:
    """Returns the error for a data file that no longer matches its checksums."""
    return InputError(
        f"{path} has changed since the run began. Nothing was trained on the new content. "
        "Change it back and resume, or start a new run with another run.dir."
    )


class FileArray:
    """A one-dimensional array that stays on disk, and is read a slice at a time."""

    def __init__(
        self, reader: CheckedReader, path: str, dtype: str, length: int, offset: int = 0
    ) -> None:
        self._reader = reader
        self._path = path
        self._dtype = np.dtype(dtype)
        self._length = length
        self._offset = offset

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def read(self, start: int, end: int) -> Array:
        width = self._dtype.itemsize
        content = self._reader.read(self._path, self._offset + start * width, (end - start) * width)
        return np.frombuffer(content, self._dtype)

    def places_of(self, least: int, below: int) -> tuple[int, int]:
        """In a sorted array, returns the start and end of the values in `range(least, below)`."""
        start = bisect.bisect_left(self, least)
        # The end is usually in the same block, so search for it in doubling steps. The distance can
        # exceed `below - least`, because empty documents repeat a value.
        span = 1
        while start + span < len(self) and self[start + span] < below:
            span *= 2
        return start, bisect.bisect_left(self, below, start, min(start + span, len(self)))


class TextBytes(FileArray):
    """Reads a text file in place, as one document with a token for each byte."""

    def document_starts(self, start: int, end: int) -> Array:
        return np.zeros(int(start == 0), np.int64)


def split_range(bounds: Sequence[int], start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Splits a range over pieces that meet at `bounds`, into (piece, start in it, end in it)."""
    while start < end:
        index = bisect.bisect_right(bounds, start) - 1
        stop = min(end, bounds[index + 1])
        yield index, start - bounds[index], stop - bounds[index]
        start = stop


def megatron_index_path(path: str) -> str | None:
    """Returns the `.idx` path for either file of a Megatron pair, and None for any other name."""
    prefix, suffix = os.path.splitext(path)
    return f"{prefix}.idx" if suffix in (".idx", ".bin") else None


def megatron_bin_path(index: str) -> str:
    """Returns the path of the `.bin` file that a Megatron index describes."""
    return index.removesuffix(".idx") + ".bin"


class MegatronTokens:
    """Reads the tokens of Megatron-LM's `.bin` and `.idx` pair in place."""

    def __init__(self, reader: CheckedReader, index: str) -> None:
        dtype, sequences, documents = _read_header(reader, index)
        self._width = np.dtype(dtype).itemsize
        lengths = FileArray(reader, index, "<i4", sequences, _HEADER.size)
        self._offsets = FileArray(reader, index, "<i8", sequences, _HEADER.size + 4 * sequences)
        self._firsts = FileArray(reader, index, "<i8", documents, _HEADER.size + 12 * sequences)
        last = sequences - 1
        self.count = self._offsets[last] // self._width + lengths[last] if sequences else 0
        path = megatron_bin_path(index)
        size, expected = os.path.getsize(path), self.count * self._width
        if size != expected:
            raise InputError(
                f"{path} has {size} bytes, and its index describes {expected}. "
                "It is truncated or belongs to another index. Copy both files again."
            )
        self.read = FileArray(reader, path, dtype, self.count).read

    def document_starts(self, start: int, end: int) -> Array:
        """Returns the offsets, between `start` and `end`, at which documents begin."""
        first, last = self._offsets.places_of(start * self._width, end * self._width)
        sequences = self._firsts.read(*self._firsts.places_of(first, last))
        return self._offsets.read(first, last).take(sequences - first) // self._width


def _read_header(reader: CheckedReader, index: str) -> tuple[str, int, int]:
    if not os.path.exists(index):
        raise InputError(
            f"{megatron_bin_path(index)} has no {os.path.basename(index)} beside it. "
            "Megatron's data needs both files. If this is text, rename it."
        )
    header = reader.read(index, 0, min(_HEADER.size, os.path.getsize(index)))
    magic, version, code, sequences, documents = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC or version != 1:
        raise InputError(
            f"{index} is not a Megatron index (MMIDIDX, version 1). "
            "Make it with Megatron's preprocess_data.py, or use `monarch-slurm data prepare`."
        )
    if os.path.getsize(index) < _HEADER.size + 12 * sequences + 8 * documents:
        raise InputError(f"{index} is truncated. Copy it again.")
    if code not in _DTYPES:
        raise InputError(f"{index} describes no integers (type {code}). Name an index of tokens.")
    return _DTYPES[code], sequences, documents


@dataclass(frozen=True)
class InputPosition:
    """How far `data prepare` has read its input files."""

    files: int = 0
    chunks: int = 0
    """The number of chunks read from the file that follows the finished `files`."""
    crc: int = 0
    """A checksum of all that input, by which a resumed preparation recognises it."""


@dataclass(frozen=True, kw_only=True)
class PreparedManifest:
    """The content of `prepared.json`, which describes a prepared folder and how complete it is."""

    kind: str
    """Either `text` or `chat`."""
    tokenizer: str
    """The tokenizer's fingerprint."""
    dtype: str
    shard_tokens: int
    position: InputPosition = field(default_factory=InputPosition)
    tokens: int = 0
    documents: int = 0
    tokens_crc: int = 0
    """The CRC-32 of all the shards, concatenated."""
    documents_crc: int = 0
    finished: bool = False
    empty_records: int = 0
    bad_records: int = 0
    """The number of malformed records that `--skip-bad` left out."""
    copied_files: int = 0
    """The number of input files left out because an earlier one has the same content."""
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
                f"{folder / MANIFEST_FILE} is damaged: {error}. "
                "Prepare the data again in a new folder."
            ) from None

    def write(self, folder: Path) -> None:
        write_json(folder / MANIFEST_FILE, asdict(self))

    @property
    def content(self) -> bytes:
        """Identifies the folder's tokens, whichever files they came from."""
        return repr((self.tokens, self.documents, self.tokens_crc, self.documents_crc)).encode()

    @property
    def skipped(self) -> str:
        """Says in words how many records and files were left out, or is "" if none were."""
        counts = {
            "empty record": self.empty_records,
            "malformed record": self.bad_records,
            "duplicate file": self.copied_files,
        }
        words = [f"{n:,} {what}{'s' if n > 1 else ''}" for what, n in counts.items() if n]
        return " and ".join(words)

    @property
    def shard_bounds(self) -> list[int]:
        return [*range(0, self.tokens, self.shard_tokens), self.tokens]

    def file_sizes(self) -> dict[str, int]:
        """Returns the size in bytes that each shard, and then the document index, must have."""
        width, bounds = np.dtype(self.dtype).itemsize, self.shard_bounds
        shards = range(len(bounds) - 1)
        sizes = {self.shard_name(n): (bounds[n + 1] - bounds[n]) * width for n in shards}
        return {**sizes, DOCUMENTS_FILE: 8 * self.documents}

    def shard_name(self, number: int) -> str:
        return f"tokens-{number:05d}.u{8 * np.dtype(self.dtype).itemsize}"


def input_line(digest: str, size: int) -> bytes:
    """Formats a line of `inputs.txt`. All are equally long, so a resume can truncate by count."""
    return f"{digest} {size:16}\n".encode()


def read_inputs(folder: Path) -> dict[str, int]:
    """Returns, by digest, the size of each file that the folder lists as one of its inputs."""
    try:
        lines = (folder / INPUTS_FILE).read_text().splitlines()
        return {digest: int(size) for digest, size in map(str.split, lines)}
    except FileNotFoundError:
        return {}
    except ValueError:
        raise InputError(f"{folder / INPUTS_FILE} is damaged. Copy it again.") from None


def is_prepared(path: str | Path) -> bool:
    """True if the path is a folder from `data prepare`, finished or not."""
    return os.path.isfile(os.path.join(path, MANIFEST_FILE))


def finished_manifest(folder: Path) -> PreparedManifest:
    """Returns a prepared folder's manifest, and refuses an unfinished or truncated folder."""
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


def require_intact(folder: str, manifest: PreparedManifest, files: Sequence[Checksums]) -> None:
    """Compares the checksums of a folder's files, in `file_sizes` order, with its manifest."""
    *shards, documents = files
    if (joined_crc(shards), documents.crc) != (manifest.tokens_crc, manifest.documents_crc):
        raise InputError(
            f"{folder} has changed since it was prepared: its files do not match the checksums in "
            f"{MANIFEST_FILE}. Copy it again, or prepare the data again in a new folder."
        )


def verified_manifest(folder: Path) -> PreparedManifest:
    """Returns a finished folder's manifest, after checking the content of all its files."""
    manifest = finished_manifest(folder)
    files = checksums_of([str(folder / name) for name in manifest.file_sizes()])
    require_intact(str(folder), manifest, files)
    return manifest


class PreparedTokens:
    """Reads the tokens and documents of a prepared folder."""

    def __init__(self, reader: CheckedReader, folder: str) -> None:
        self._reader = reader
        self._folder = folder
        self.manifest = manifest = PreparedManifest.read(Path(folder))
        self._bounds = manifest.shard_bounds
        self._starts = FileArray(reader, f"{folder}/{DOCUMENTS_FILE}", "<u8", manifest.documents)

    def read(self, start: int, end: int) -> Array:
        pieces = split_range(self._bounds, start, end)
        return np.concatenate([self._shard(number).read(*span) for number, *span in pieces])

    def document_starts(self, start: int, end: int) -> Array:
        return self._starts.read(*self._starts.places_of(start, end)).astype(np.int64)

    def document(self, number: int, most: int) -> Array:
        """Returns the tokens of one document, cut off after `most` of them."""
        start, is_last = self._starts[number], number + 1 == len(self._starts)
        end = self.manifest.tokens if is_last else self._starts[number + 1]
        return self.read(start, min(end, start + most))

    def documents_longer_than(self, length: int) -> Iterator[tuple[int, int]]:
        """Yields the number and the length of each document that has more tokens than this."""
        for first, lengths in self.document_lengths():
            for place in np.flatnonzero(lengths > length):
                yield first + int(place), int(lengths[place])

    def document_lengths(self) -> Iterator[tuple[int, Array]]:
        """Yields the lengths of all documents in blocks, each after the number of its first."""
        count = len(self._starts)
        for first in range(0, count, _STARTS_AT_ONCE):
            last = min(first + _STARTS_AT_ONCE, count)
            end = self._starts[last] if last < count else self.manifest.tokens
            yield first, np.diff(self._starts.read(first, last).astype(np.int64), append=end)

    def _shard(self, number: int) -> FileArray:
        path = f"{self._folder}/{self.manifest.shard_name(number)}"
        return FileArray(self._reader, path, self.manifest.dtype, self.manifest.shard_tokens)


Tokens: TypeAlias = TextBytes | MegatronTokens | PreparedTokens
