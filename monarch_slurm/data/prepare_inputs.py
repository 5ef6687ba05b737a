"""Reads all the input files of a preparation in order, from where an interrupted one stopped."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from monarch_slurm.data.checksums import digest_of
from monarch_slurm.data.formats import (
    COMPRESSIONS,
    READ_ERRORS,
    binary_format_of,
    damaged_error,
    open_decompressed,
)
from monarch_slurm.data.paths import excerpts, file_identity
from monarch_slurm.data.readers import (
    DEFAULT_FIELDS,
    Chunk,
    ChunkReader,
    Passage,
    RawBytes,
    Records,
)
from monarch_slurm.data.token_files import InputPosition, PreparedManifest, input_line
from monarch_slurm.errors import InputError

_HEAD_BYTES = 2**16


class SeenFiles:
    """Recognises a file with the content of an earlier one, even if either is compressed.

    It hashes the start of each file, and the whole of only those that start alike.
    """

    def __init__(self) -> None:
        self._unread: dict[bytes, list[str]] = {}
        self._contents: set[bytes] = set()

    def add(self, path: str) -> None:
        self._unread.setdefault(_hash(path, whole=False), []).append(path)

    def has_content_of(self, path: str) -> bool:
        alike = self._unread.get(_hash(path, whole=False))
        if alike is None:
            return False
        while alike:
            self._contents.add(_hash(alike.pop(), whole=True))
        content = _hash(path, whole=True)
        return content in self._contents and content != hashlib.sha256().digest()


def _hash(path: str, *, whole: bool) -> bytes:
    packing = binary_format_of(path)
    with open(path, "rb") as file:
        try:
            stream = open_decompressed(file, packing if packing in COMPRESSIONS else None)
            if whole:
                return hashlib.file_digest(stream, "sha256").digest()
            return hashlib.sha256(stream.read(_HEAD_BYTES)).digest()
        except READ_ERRORS as error:
            raise damaged_error(path, error) from None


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
    done = manifest.position
    crc, bytes_before, is_skipping = zlib.crc32(reader.field.encode()), 0, done != InputPosition()
    seen = SeenFiles()
    for number, path in enumerate(paths):
        is_copy = (
            manifest.checks_whole_inputs and number >= done.files and seen.has_content_of(path)
        )
        seen.add(path)
        for fed in _feed_file(path, reader, InputPosition(number, 0, crc), manifest, is_copy):
            place = fed.position
            if not is_skipping:
                yield fed._replace(input_bytes=bytes_before + fed.input_bytes)
            elif (place.files, place.chunks) >= (done.files, done.chunks):
                if place != done:
                    raise _changed()
                is_skipping = False
        crc, bytes_before = place.crc, bytes_before + os.path.getsize(path)
    if is_skipping:
        raise _changed()


def was_made_from(manifest: PreparedManifest, paths: list[str], field: str) -> bool:
    """True if a finished folder was prepared from files with the content that these have now."""
    crc = zlib.crc32(field.encode())
    for path in paths:
        crc, _ = _with_file(crc, path, manifest)
    return manifest.position == InputPosition(len(paths), 0, crc)


def _feed_file(
    path: str, reader: ChunkReader, start: InputPosition, manifest: PreparedManifest, is_copy: bool
) -> Iterator[InputChunk]:
    """A file under way is recognised by its chunks so far: what follows them may be corrected."""
    crc, is_done = start.crc, start.files < manifest.position.files
    version = file_identity(path)
    with open(path, "rb") as file:
        for count, chunk in enumerate(() if is_done or is_copy else reader.chunks(path, file), 1):
            crc = zlib.crc32(_checksummed_content(chunk), crc)
            yield InputChunk(chunk, InputPosition(start.files, count, crc), file.tell())
    crc, digest = _with_file(start.crc, path, manifest)
    if file_identity(path) != version:
        raise InputError(f"{path} changed while it was read. Wait until it is written in full.")
    if digest and reader.field not in DEFAULT_FIELDS.values():  # another column is other data
        digest = hashlib.sha256(f"{digest} {reader.field}".encode()).hexdigest()[: len(digest)]
    nothing, size = Records(path, "line", 0, []), os.path.getsize(path)
    line = input_line(digest, size) if digest else b""
    yield InputChunk(nothing, InputPosition(start.files + 1, 0, crc), size, line, is_copy)


def _checksummed_content(chunk: Chunk) -> bytes:
    if isinstance(chunk, RawBytes):
        return chunk.content
    items = chunk if isinstance(chunk, Passage) else chunk.items
    return "".join(map(str, items)).encode(errors="surrogatepass")  # Records may hold bad bytes.


def _with_file(crc: int, path: str, manifest: PreparedManifest) -> tuple[int, str | None]:
    """Returns the checksum of the input so far and, if the file was read in full, its digest."""
    if manifest.checks_whole_inputs:
        digest = digest_of(path)
        return zlib.crc32(digest.encode(), crc), digest
    for excerpt in excerpts(path):
        crc = zlib.crc32(excerpt, crc)
    return crc, None


def _changed() -> InputError:
    return InputError(
        "the folder was begun with other input files or another --field, or a file has changed. "
        "Give the same ones in the same order, remove the folder, or choose another --out."
    )
