"""Reads all the input files of a preparation in order, from where an interrupted one stopped."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from functools import cache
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
    done, bytes_before = manifest.position, 0
    position = InputPosition(crc=zlib.crc32(reader.field.encode()))
    is_skipping = done != InputPosition()
    for path, is_copy in _with_copies_marked(paths, manifest):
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


def _with_copies_marked(paths: list[str], manifest: PreparedManifest) -> Iterator[tuple[str, bool]]:
    """Yields each path, and whether it is yet to be read and repeats an earlier file's content.

    Either file may be compressed. Only files that start alike are hashed in full.
    """
    by_start: dict[bytes, list[str]] = {}
    content, empty = cache(_hash), hashlib.sha256().digest()
    for number, path in enumerate(paths):
        start = _hash(path, _HEAD_BYTES)
        alike = by_start.setdefault(start, [])
        may_skip = manifest.checks_whole_inputs and number >= manifest.position.files
        yield path, may_skip and start != empty and any(content(p) == content(path) for p in alike)
        alike.append(path)


def _hash(path: str, size: int | None = None) -> bytes:
    with open(path, "rb") as file, decompressed(path, file) as stream:
        if size:
            return hashlib.sha256(stream.read(size)).digest()
        return hashlib.file_digest(stream, "sha256").digest()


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
