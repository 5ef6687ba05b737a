"""Reads an input file as chunks of bounded size. Where it cuts depends on the content alone."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from monarch_slurm.data.formats import Container, Format, encoding_of, format_of
from monarch_slurm.data.json_array import json_elements
from monarch_slurm.data.parquet import parquet_rows
from monarch_slurm.data.unpacking import READ_ERRORS, damaged_error, open_decompressed
from monarch_slurm.errors import InputError

# A resumed preparation counts chunks, and refuses its inputs if they are cut elsewhere.
CHUNK_CHARACTERS = 2**18
LONGEST_RECORD = {"text": 2**24, "chat": 2**21}
DEFAULT_FIELDS = {"text": "text", "chat": "messages"}
"""The key that each kind of record is read from by default."""

# No tokenizer in use joins across a single space between words, or across a lone line break.
_SEAMS = (re.compile(r"(?s:.*)[^\W\d_](?= [^\W\d_])"), re.compile(r"(?s:.*)\S\n(?=\S)"))
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Passage(NamedTuple):
    """A stretch of a text file, which is one document."""

    text: str
    opens: bool
    closes: bool


class RawBytes(NamedTuple):
    """A stretch of a text file for the `bytes` tokenizer, which never decodes it."""

    content: bytes
    opens: bool


class Oversized(NamedTuple):
    """Stands for a record that is too long to be read."""

    limit: int


@dataclass(frozen=True)
class Records:
    path: str
    unit: str
    """`line` for JSON Lines, `record` for a JSON array, and `row` for Parquet."""
    first: int
    items: list[Any]
    """Unparsed JSON, or for Parquet a whole row of chat or the value of the text column."""


Chunk: TypeAlias = Passage | RawBytes | Records


@dataclass(frozen=True)
class ChunkReader:
    kind: str
    field: str
    verbatim: bool
    """Whether text files are passed on byte for byte."""
    has_only_records: bool = False
    """Whether a file holds records whatever its name and content."""

    def format_of(self, path: str) -> Format:
        return format_of(path, self.has_only_records)

    def chunks(self, path: str, file: BinaryIO) -> Iterator[Chunk]:
        container, compression = self.format_of(path)
        longest = LONGEST_RECORD[self.kind]
        try:
            stream = open_decompressed(file, compression)
            if container is Container.PARQUET:
                yield from self._records(path, "row", self._rows(path, file))
            elif container is Container.JSON_LINES:
                text = _decoded(stream)
                yield from self._records(path, "line", _lines(text, longest))
            elif container is Container.JSON:
                text = _decoded(stream)
                yield from self._records(path, "record", json_elements(path, text, longest))
            elif self.verbatim:
                for number, block in enumerate(iter(lambda: stream.read(CHUNK_CHARACTERS), b"")):
                    yield RawBytes(block, opens=number == 0)
            else:
                text = _decoded(stream)
                yield from _checked(path, _passages(text))
        except READ_ERRORS as error:
            raise damaged_error(path, error) from None

    def _records(self, path: str, unit: str, items: Iterable[Any]) -> Iterator[Records]:
        batch, size, first, longest = [], 0, 1, LONGEST_RECORD[self.kind]
        for number, item in enumerate(items, 1):
            length = len(str(item))
            batch.append(item if length <= longest else Oversized(longest))
            size += length + 1
            if size >= CHUNK_CHARACTERS:
                yield Records(path, unit, first, batch)
                batch, size, first = [], 0, number + 1
        if batch:
            yield Records(path, unit, first, batch)

    def _rows(self, path: str, file: BinaryIO) -> Iterator[Any]:
        if self.kind == "chat":
            yield from parquet_rows(path, file, None)
            return
        for row in parquet_rows(path, file, self.field):
            if self.field not in row:
                raise InputError(f"{path}: {describe_missing_field(self.field, row)}")
            yield row[self.field]


def describe_missing_field(field: str, present: Iterable[str]) -> str:
    names = ", ".join(list(present)[:12]) or "nothing"
    return f"it has no `{field}`, but has {names}. Name one with `data prepare --field`."


def safe_cut(text: str, start: int, end: int) -> int:
    """A late place before `end` at which a cut changes no token; failing that, `end`."""
    found = (pattern.match(text, (start + end) // 2, end) for pattern in _SEAMS)
    return next((match.end() for match in found if match), end)


def _decoded(stream: io.BufferedReader) -> io.TextIOWrapper:
    """Without its byte order mark, with plain line feeds, and with bad bytes kept for a report."""
    return io.TextIOWrapper(stream, encoding_of(stream.peek(3)), "surrogateescape")


def _lines(stream: io.TextIOWrapper, longest: int) -> Iterator[str]:
    """Of a line that is too long, this yields one character too many and drops the rest."""
    while line := stream.readline(longest + 1):
        yield line
        while line and not line.endswith("\n"):
            line = stream.readline(longest + 1)


def _passages(stream: io.TextIOWrapper) -> Iterator[Passage]:
    text, opens = stream.read(CHUNK_CHARACTERS), True
    while text:
        text += stream.read(CHUNK_CHARACTERS + 1 - len(text))
        closes = len(text) <= CHUNK_CHARACTERS
        end = len(text) if closes else safe_cut(text, 0, CHUNK_CHARACTERS)
        yield Passage(text[:end], opens, closes)
        text, opens = text[end:], False


def _checked(path: str, passages: Iterable[Passage]) -> Iterator[Passage]:
    line = 1
    for passage in passages:
        if bad := _NOT_TEXT.search(passage.text):
            line += passage.text.count("\n", 0, bad.start())
            raise InputError(
                f"{path}, line {line}: byte {ord(bad[0]) & 0xFF:#04x} is not UTF-8 text. "
                "Convert the file to UTF-8, as `iconv -f ENCODING -t UTF-8` does."
            )
        line += passage.text.count("\n")
        yield passage
