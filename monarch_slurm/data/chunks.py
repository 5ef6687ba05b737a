"""Reads an input file as chunks of bounded size. Where it cuts depends on the content alone."""

import codecs
import contextlib
import io
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from monarch_slurm.data.paths import is_json_lines, packing_of
from monarch_slurm.data.unpacking import COMPRESSIONS, unpacked
from monarch_slurm.errors import InputError
from monarch_slurm.hub.fetching import require

# A resumed preparation counts chunks, and refuses its inputs if they are cut elsewhere.
CHUNK_CHARACTERS = 2**18
LONGEST_RECORD = {"text": 2**24, "chat": 2**21}
_PARQUET_ROWS = 32

# No tokenizer in use joins across a single space between words, or across a lone line break.
_SEAMS = (re.compile(r"(?s:.*)[^\W\d_](?= [^\W\d_])"), re.compile(r"(?s:.*)\S\n(?=\S)"))
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class Passage(NamedTuple):
    """A stretch of a text file, which is one document."""

    text: str
    opens: bool
    closes: bool


_DAMAGE = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)
_TAR = (b"ustar\x0000", b"ustar  \0")


@dataclass(frozen=True)
class Records:
    path: str
    unit: str
    """`line` for unparsed JSON, or `row` for the dicts of a Parquet file."""
    first: int
    items: list[Any]


Chunk: TypeAlias = Passage | Records


@dataclass(frozen=True)
class Reader:
    kind: str
    field: str
    verbatim: bool
    """Text files are passed on byte for byte, as Latin-1."""
    has_only_records: bool = False
    """Whether a file is JSON Lines whatever its name."""

    def require_readable(self, path: str) -> None:
        packing = packing_of(path)
        if packing not in (None, "Parquet", *COMPRESSIONS):
            raise InputError(
                f"{path} is in the {packing} format. Give text, JSON Lines or Parquet files."
            )
        with open(path, "rb") as file, contextlib.suppress(*_DAMAGE):  # that is told of later
            is_tar = packing != "Parquet" and unpacked(file, packing).read(265)[257:] in _TAR
            if is_tar:
                raise InputError(f"{path} is a tar archive. Unpack it, and give the files in it.")

    def chunks(self, path: str, file: BinaryIO) -> Iterator[Chunk]:
        packing = packing_of(path)
        try:
            if packing == "Parquet":
                yield from self._records(path, "row", self._rows(path, file))
            elif is_json_lines(path) or self.has_only_records:
                text, longest = _decoded(unpacked(file, packing)), LONGEST_RECORD[self.kind]
                yield from self._records(path, "line", iter(lambda: text.readline(longest + 1), ""))
            elif self.verbatim:
                text = io.TextIOWrapper(unpacked(file, packing), "latin-1", newline="")
                yield from _passages(text)
            else:
                text = _decoded(unpacked(file, packing))
                yield from _checked(path, _passages(text))
        except _DAMAGE as error:
            raise _damaged(path, error) from None

    def _records(self, path: str, unit: str, items: Iterable[Any]) -> Iterator[Records]:
        batch, size, first, longest = [], 0, 1, LONGEST_RECORD[self.kind]
        for number, item in enumerate(items, 1):
            length = len(str(item))
            if length > longest:
                raise InputError(
                    f"{path}, {unit} {number}: the record is longer than {longest:,} characters. "
                    f"Split it, and keep to one record a {unit}."
                )
            batch.append(item)
            size += length + 1
            if size >= CHUNK_CHARACTERS:
                yield Records(path, unit, first, batch)
                batch, size, first = [], 0, number + 1
        if batch:
            yield Records(path, unit, first, batch)

    def _rows(self, path: str, file: BinaryIO) -> Iterator[Any]:
        arrow, parquet = (require(name, path) for name in ("pyarrow", "pyarrow.parquet"))
        try:
            # Without these options a whole row group is read at once, and it may be the whole file.
            table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            columns = None if self.kind == "chat" else [self.field]
            if columns and self.field not in (present := table.schema_arrow.names):
                raise InputError(f"{path}: {lacking(self.field, present)}")
            for rows in table.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False):
                yield from rows.to_pylist()
        except arrow.ArrowException as error:
            raise _damaged(path, error) from None


def lacking(field: str, present: Iterable[str]) -> str:
    names = ", ".join(list(present)[:12]) or "nothing"
    return f"it has no `{field}`, but has {names}. Name one with `data prepare --field`."


def seam(text: str, start: int, end: int) -> int:
    """A late place before `end` at which a cut changes no token; failing that, `end`."""
    found = (pattern.match(text, (start + end) // 2, end) for pattern in _SEAMS)
    return next((match.end() for match in found if match), end)


def _decoded(stream: io.BufferedReader) -> io.TextIOWrapper:
    """Without its byte order mark, with plain line feeds, and with bad bytes kept for a report."""
    is_wide = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", "surrogateescape")


def _passages(stream: io.TextIOWrapper) -> Iterator[Passage]:
    text, opens = stream.read(CHUNK_CHARACTERS), True
    while text:
        text += stream.read(CHUNK_CHARACTERS + 1 - len(text))
        closes = len(text) <= CHUNK_CHARACTERS
        end = len(text) if closes else seam(text, 0, CHUNK_CHARACTERS)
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


def _damaged(path: str, error: Exception) -> InputError:
    reason = str(error).partition("\n")[0].rstrip(".")
    return InputError(f"{path} is damaged or truncated: {reason}. Fetch or copy it again.")
