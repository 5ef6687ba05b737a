"""Reads all the input files of a preparation in order, from where an interrupted one stopped."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from monarch_slurm.data import readers
from monarch_slurm.data.checksums import digest_of
from monarch_slurm.data.formats import decompressed
from monarch_slurm.data.paths import excerpts, file_identity
from monarch_slurm.data.readers import Chunk, ChunkReader
from monarch_slurm.data.token_files import InputPosition, PreparedManifest, input_line
from monarch_slurm.errors import InputError

_HEAD_BYTES = 2**16
_CHANGED = (
    "the folder was begun with other input files or another --field, or a file has changed. "
    "Give the same ones in the same order, remove the folder, or choose another --out."
)


class SeenFiles:
    """Recognises a file with the content of an earlier one, even if either is compressed.

    It hashes the start of each file, and the whole of only those that start alike.
    """

    def __init__(self) -> None:
        self._unread: dict[bytes, list[str]] = {}
        self._contents: set[bytes] = set()

    def add(self, path: str) -> None:
        self._unread.setdefault(_hash(path, whole=False), []).append(path)

    def has_copy_of(self, path: str) -> bool:
        alike = self._unread.get(_hash(path, whole=False))
        if alike is None:
            return False
        while alike:
            self._contents.add(_hash(alike.pop(), whole=True))
        content = _hash(path, whole=True)
        return content in self._contents and content != hashlib.sha256().digest()


def _hash(path: str, *, whole: bool) -> bytes:
    with open(path, "rb") as file, decompressed(path, file) as stream:
        if whole:
            return hashlib.file_digest(stream, "sha256").digest()
        return hashlib.sha256(stream.read(_HEAD_BYTES)).digest()


class InputChunk(NamedTuple):
    """A chunk of input, with the bookkeeping to record once its tokens are written."""

    chunk: Chunk
    position: InputPosition
    """Where the preparation stands after this chunk."""
    input_bytes: int
    """How many bytes of all the files have been read by then."""
    input_line: bytes = b""
    """For a file's last chunk, the file's line in `inputs.txt`."""
    is_copy: bool = False
    """True if a file was left out because an earlier one has the same content."""


def read_chunks(
    paths: list[str], reader: ChunkReader, manifest: PreparedManifest
) -> Iterator[InputChunk]:
    """Yields the chunks that the manifest does not cover yet.

    If the input that it does cover has changed, this raises InputError before it yields anything.
    """
    done, seen, bytes_before = manifest.position, SeenFiles(), 0
    position = InputPosition(crc=zlib.crc32(reader.field.encode()))
    is_skipping = done != InputPosition()
    for number, path in enumerate(paths):
        is_copy = manifest.checks_whole_inputs and number >= done.files and seen.has_copy_of(path)
        seen.add(path)
        for item in _file_chunks(path, reader, position, manifest, is_copy):
            position = item.position
            if not is_skipping:
                yield item._replace(input_bytes=bytes_before + item.input_bytes)
            elif (position.files, position.chunks) >= (done.files, done.chunks):
                if position != done:
                    raise InputError(_CHANGED)
                is_skipping = False
        bytes_before += os.path.getsize(path)
    if is_skipping:
        raise InputError(_CHANGED)


def was_made_from(manifest: PreparedManifest, paths: list[str], field: str) -> bool:
    """True if a finished folder was prepared from files with the content that these have now."""
    crc = zlib.crc32(field.encode())
    for path in paths:
        crc, _ = _with_file(crc, path, manifest)
    return manifest.position == InputPosition(len(paths), 0, crc)


def _file_chunks(
    path: str, reader: ChunkReader, start: InputPosition, manifest: PreparedManifest, is_copy: bool
) -> Iterator[InputChunk]:
    """Yields a file's chunks, and then an empty one that marks the file as finished."""
    # A partly read file is recognised by its chunks so far, so what follows may be corrected.
    crc, is_done = start.crc, start.files < manifest.position.files
    version = file_identity(path)
    with open(path, "rb") as file:
        for count, chunk in enumerate(() if is_done or is_copy else reader.chunks(path, file), 1):
            items = chunk if isinstance(chunk, readers.Passage) else chunk.items
            # Records may hold invalid bytes, as surrogates.
            crc = zlib.crc32("".join(map(str, items)).encode(errors="surrogatepass"), crc)
            yield InputChunk(chunk, InputPosition(start.files, count, crc), file.tell())
    crc, digest = _with_file(start.crc, path, manifest)
    if file_identity(path) != version:
        raise InputError(f"{path} changed while it was read. Wait until it is written in full.")
    # Another column of the same file is other data.
    if digest and reader.field not in readers.DEFAULT_FIELDS.values():
        digest = hashlib.sha256(f"{digest} {reader.field}".encode()).hexdigest()[: len(digest)]
    nothing, size = readers.Records(path, "line", 0, []), os.path.getsize(path)
    line = input_line(digest, size) if digest else b""
    yield InputChunk(nothing, InputPosition(start.files + 1, 0, crc), size, line, is_copy)


def _with_file(crc: int, path: str, manifest: PreparedManifest) -> tuple[int, str | None]:
    """Returns the checksum of the input so far and, if the file was read in full, its digest."""
    if manifest.checks_whole_inputs:
        digest = digest_of(path)
        return zlib.crc32(digest.encode(), crc), digest
    for excerpt in excerpts(path):
        crc = zlib.crc32(excerpt, crc)
    return crc, None
