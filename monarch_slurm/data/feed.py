"""The chunks of all input files in order, from where an earlier preparation stopped."""

import os
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from monarch_slurm.data.checksums import checksums_of
from monarch_slurm.data.chunks import Chunk, Passage, Reader, Records
from monarch_slurm.data.paths import excerpts, file_identity
from monarch_slurm.data.prepared import Bookmark, Manifest
from monarch_slurm.errors import InputError


class Fed(NamedTuple):
    chunk: Chunk
    position: Bookmark
    """Where a preparation stands once the chunk is written."""
    input_bytes: int
    """How much of all the files has been read by then."""


def feed(paths: list[str], reader: Reader, manifest: Manifest) -> Iterator[Fed]:
    """Raises InputError before it yields anything, if what `manifest` covers has changed."""
    done = manifest.position
    crc, bytes_before, is_skipping = zlib.crc32(reader.field.encode()), 0, done != Bookmark()
    for number, path in enumerate(paths):
        for fed in _feed_file(path, reader, Bookmark(number, 0, crc), manifest):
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


def was_made_from(manifest: Manifest, paths: list[str], field: str) -> bool:
    """True if a finished folder was prepared from files with the content that these have now."""
    crc = zlib.crc32(field.encode())
    for path in paths:
        crc = _with_file(crc, path, manifest)
    return manifest.position == Bookmark(len(paths), 0, crc)


def _feed_file(path: str, reader: Reader, start: Bookmark, manifest: Manifest) -> Iterator[Fed]:
    """A file under way is recognised by its chunks so far: what follows them may be corrected."""
    crc, is_done = start.crc, start.files < manifest.position.files
    version = file_identity(path)
    with open(path, "rb") as file:
        for count, chunk in enumerate(() if is_done else reader.chunks(path, file), 1):
            content = chunk if isinstance(chunk, Passage) else chunk.items
            crc = zlib.crc32("".join(map(str, content)).encode(errors="surrogatepass"), crc)
            yield Fed(chunk, Bookmark(start.files, count, crc), file.tell())
    crc = _with_file(start.crc, path, manifest)
    if file_identity(path) != version:
        raise InputError(f"{path} changed while it was read. Wait until it is written in full.")
    nothing = Records(path, "line", 0, [])
    yield Fed(nothing, Bookmark(start.files + 1, 0, crc), os.path.getsize(path))


def _with_file(crc: int, path: str, manifest: Manifest) -> int:
    if manifest.checks_whole_inputs:
        return zlib.crc32(checksums_of([path])[0].digest.encode(), crc)
    for excerpt in excerpts(path):
        crc = zlib.crc32(excerpt, crc)
    return crc


def _changed() -> InputError:
    return InputError(
        "the folder was begun with other input files or another --field, or a file has changed. "
        "Give the same ones in the same order, remove the folder, or choose another --out."
    )
