"""The chunks of all input files in order, from where an earlier preparation stopped."""

import os
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from monarch_slurm.data.chunks import Chunk, Passage, Reader, Records
from monarch_slurm.data.paths import excerpts
from monarch_slurm.data.prepared import Bookmark
from monarch_slurm.errors import InputError


class Fed(NamedTuple):
    chunk: Chunk
    position: Bookmark
    """Where a preparation stands once the chunk is written."""
    input_bytes: int
    """How much of all the files has been read by then."""


def feed(paths: list[str], reader: Reader, done: Bookmark) -> Iterator[Fed]:
    """Raises InputError before it yields anything, if what was read up to `done` has changed."""
    crc, bytes_before, is_skipping = zlib.crc32(reader.field.encode()), 0, done != Bookmark()
    for number, path in enumerate(paths):
        for fed in _feed_file(path, reader, Bookmark(number, 0, crc), number < done.files):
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


def _feed_file(path: str, reader: Reader, start: Bookmark, is_done: bool) -> Iterator[Fed]:
    """A file under way is recognised by its chunks so far: what follows them may be corrected."""
    crc = start.crc
    with open(path, "rb") as file:
        for count, chunk in enumerate(() if is_done else reader.chunks(path, file), 1):
            content = chunk if isinstance(chunk, Passage) else chunk.items
            crc = zlib.crc32("".join(map(str, content)).encode(errors="surrogatepass"), crc)
            yield Fed(chunk, Bookmark(start.files, count, crc), file.tell())
    crc = start.crc
    for excerpt in excerpts(path):
        crc = zlib.crc32(excerpt, crc)
    nothing = Records(path, "line", 0, [])
    yield Fed(nothing, Bookmark(start.files + 1, 0, crc), os.path.getsize(path))


def _changed() -> InputError:
    return InputError(
        "the folder was begun with other input files, or another --field. "
        "Give the same ones in the same order, remove the folder, or choose another --out."
    )
