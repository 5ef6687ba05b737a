"""Reads text, JSON and Parquet files as chunks of bounded size, which can be tokenized apart.

Where a file is cut depends on its content alone, so a resumed preparation finds the same chunks.
"""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple, NoReturn, TextIO, TypeAlias

from monarch_slurm.data import formats
from monarch_slurm.data.formats import Container
from monarch_slurm.data.hub import import_optional
from monarch_slurm.errors import InputError

# Changing this would stop unfinished folders from resuming, as their position counts chunks.
CHUNK_CHARACTERS = 2**18
LONGEST_RECORD = {"text": 2**24, "chat": 2**21}
DEFAULT_FIELDS = {"text": "text", "chat": "messages"}
"""The key that each kind of record is read from by default."""

# No common tokenizer has a token that spans a single space between words, or a lone line break.
_SAFE_CUTS = (re.compile(r"(?s:.*)[^\W\d_](?= [^\W\d_])"), re.compile(r"(?s:.*)\S\n(?=\S)"))
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_DECODER = json.JSONDecoder(strict=False)
_READ_CHARACTERS = 2**20
_BATCH_ROWS = 32


class Passage(NamedTuple):
    """A chunk of a text file. The whole file is one document, which a chunk may open or close."""

    text: str
    opens: bool
    closes: bool


class Oversized(NamedTuple):
    """Takes the place of a record that is too long to be read."""

    limit: int


class Records(NamedTuple):
    """A chunk of consecutive records. `first` is the number of the first one in its file."""

    path: str
    unit: str
    """What errors call a record: `line` in JSON Lines, `record` in an array, `row` in Parquet."""
    first: int
    items: list[Any]
    """Unparsed JSON strings or, for Parquet, whole rows (chat) or one column's values (text)."""


Chunk: TypeAlias = Passage | Records


class ChunkReader:
    """Cuts input files into chunks. With `verbatim`, text files are passed on byte for byte."""

    def __init__(self, kind: str, field: str | None, verbatim: bool) -> None:
        self.field = field or DEFAULT_FIELDS[kind]
        self.has_only_records = bool(field) or kind == "chat"
        self._kind = kind
        self._verbatim = verbatim
        self._longest = LONGEST_RECORD[kind]

    def chunks(self, path: str, file: io.BufferedReader) -> Iterator[Chunk]:
        container = formats.format_of(path, self.has_only_records)
        with formats.decompressed(path, file) as stream:
            if container is Container.PARQUET:
                yield from self._records(path, "row", self._rows(path, file))
                return
            if container is Container.TEXT and self._verbatim:
                # Latin-1 makes each byte a character. It is part of the stored format, as an
                # unfinished folder's position counts these passages and is a CRC of their text.
                yield from _passages(io.TextIOWrapper(stream, "latin-1", newline=""))
                return
            # Invalid bytes are kept, so an error can name their line, or --skip-bad can skip it.
            text = io.TextIOWrapper(stream, formats.encoding_of(stream.peek(3)), "surrogateescape")
            if container is Container.JSON_LINES:
                yield from self._records(path, "line", _lines(text, self._longest))
            elif container is Container.JSON:
                elements = _Scanner(path, text, self._longest).elements()
                yield from self._records(path, "record", elements)
            else:
                yield from _checked(path, _passages(text))

    def _records(self, path: str, unit: str, items: Iterable[Any]) -> Iterator[Records]:
        batch, size, first = [], 0, 1
        for number, item in enumerate(items, 1):
            length = len(str(item))
            batch.append(item if length <= self._longest else Oversized(self._longest))
            size += length + 1
            if size >= CHUNK_CHARACTERS:
                yield Records(path, unit, first, batch)
                batch, size, first = [], 0, number + 1
        if batch:
            yield Records(path, unit, first, batch)

    def _rows(self, path: str, file: BinaryIO) -> Iterator[Any]:
        column = None if self._kind == "chat" else self.field
        for row in _parquet_rows(path, file, column):
            if column and column not in row:
                raise InputError(f"{path}: {describe_missing_field(column, row)}")
            yield row[column] if column else row


def describe_missing_field(field: str, present: Iterable[str]) -> str:
    """Returns the error message for a record that lacks the key to train on."""
    names = ", ".join(list(present)[:12]) or "nothing"
    return f"it has no `{field}`, but has {names}. Name one with `data prepare --field`."


def safe_cut(text: str, start: int, end: int) -> int:
    """Returns an offset in the range's second half where a cut changes no token, or else `end`."""
    found = (pattern.match(text, (start + end) // 2, end) for pattern in _SAFE_CUTS)
    return next((match.end() for match in found if match), end)


def _lines(stream: io.TextIOWrapper, longest: int) -> Iterator[str]:
    """Yields lines. One that is too long is cut at `longest + 1`, so the caller can still tell."""
    while line := stream.readline(longest + 1):
        yield line
        while line and not line.endswith("\n"):
            line = stream.readline(longest + 1)


def _passages(stream: TextIO) -> Iterator[Passage]:
    """Cuts text at places where that changes no token."""
    text, opens = stream.read(CHUNK_CHARACTERS), True
    while text:
        text += stream.read(CHUNK_CHARACTERS + 1 - len(text))
        closes = len(text) <= CHUNK_CHARACTERS
        end = len(text) if closes else safe_cut(text, 0, CHUNK_CHARACTERS)
        yield Passage(text[:end], opens, closes)
        text, opens = text[end:], False


def _checked(path: str, passages: Iterable[Passage]) -> Iterator[Passage]:
    """Yields the passages. A NUL or an invalid byte raises an InputError that names its line."""
    line = 1
    for passage in passages:
        bad = _NOT_TEXT.search(passage.text)
        line += passage.text.count("\n", 0, bad.start() if bad else None)
        if bad:
            raise InputError(
                f"{path}, line {line}: byte {ord(bad[0]) & 0xFF:#04x} is not UTF-8 text. "
                "Convert the file to UTF-8, as `iconv -f ENCODING -t UTF-8` does."
            )
        yield passage


class _Scanner:
    """Steps through JSON text without holding it all. It reads more when a value is incomplete."""

    def __init__(self, path: str, stream: TextIO, longest: int) -> None:
        self._path = path
        self._stream = stream
        self._longest = longest
        self._text = ""
        self._place = 0
        self._first_line = 1

    def elements(self) -> Iterator[str]:
        """Yields the text of each element of an array. More arrays, or bare objects, may follow."""
        while self.peek():
            if not self.take("["):
                yield self.value()
                continue
            while not self.take("]"):
                yield self.value()
                if not self.take(",") and self.peek() != "]":
                    self.refuse("Expecting ',' or ']'")

    def peek(self) -> str:
        """Returns the next character that is not white space, or "" at the end of the file."""
        while True:
            visible = _NOT_SPACE.search(self._text, self._place)
            self._place = visible.start() if visible else len(self._text)
            if visible or not self._read_more():
                return self._text[self._place : self._place + 1]

    def take(self, character: str) -> bool:
        """Consumes the next character if it is this one, and returns whether it was."""
        is_next = self.peek() == character
        self._place += is_next
        return is_next

    def value(self) -> str:
        """Consumes one JSON value, and returns its text."""
        self.peek()
        while True:
            try:
                _, end = _DECODER.raw_decode(self._text, self._place)
            except json.JSONDecodeError as error:
                if len(self._text) - self._place > self._longest:
                    self.refuse(f"a record is malformed or over {self._longest:,} characters long")
                if not self._read_more():
                    self._place = error.pos
                    self.refuse(error.msg.removesuffix(" at"))
            except (ValueError, RecursionError):
                self.refuse("a record nests too deeply, or has too long a number")
            else:
                # A number at the end of the text may go on, as in `1e+` and then `5`.
                if end + 2 < len(self._text) or not self._read_more():
                    start, self._place = self._place, end
                    return self._text[start:end]

    def refuse(self, reason: str) -> NoReturn:
        line = self._first_line + self._text.count("\n", 0, self._place)
        raise InputError(
            f"{self._path}, line {line}: it is not JSON ({reason}). "
            "Correct it or, if the file is cut short, fetch it again."
        )

    def _read_more(self) -> bool:
        more = self._stream.read(max(_READ_CHARACTERS, len(self._text) - self._place))
        if more:
            self._first_line += self._text.count("\n", 0, self._place)
            self._text, self._place = self._text[self._place :] + more, 0
        return bool(more)


def _parquet_rows(path: str, file: BinaryIO, column: str | None) -> Iterator[dict[str, Any]]:
    """Yields a Parquet file's rows as JSON would have them, with only `column` if that exists."""
    arrow, parquet = (import_optional(name, path) for name in ("pyarrow", "pyarrow.parquet"))
    try:
        # Without these options a whole row group is read at once, and it may be the whole file.
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        columns = [column] if column in table.schema_arrow.names else None
        for batch in table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            rows = batch.to_pylist(maps_as_pydicts="strict")
            for field in batch.schema:
                if "arrow.json" in str(field.type) or "struct<" in str(field.type):
                    for row in rows:
                        row[field.name] = _as_in_json(row[field.name], field.type)
            yield from rows
    except (arrow.ArrowException, UnicodeError) as error:
        raise formats.damaged_error(path, error) from None
    except (ValueError, KeyError) as error:
        raise InputError(f"{path} has a column that cannot be read ({error}). Drop it.") from None


def parquet_bytes(path: str) -> int:
    """Returns the uncompressed size of a Parquet file's data."""
    arrow, parquet = (import_optional(name, path) for name in ("pyarrow", "pyarrow.parquet"))
    try:
        metadata = parquet.read_metadata(path)
    except arrow.ArrowException as error:
        raise formats.damaged_error(path, error) from None
    return sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))


def _as_in_json(value: Any, kind: Any) -> Any:
    """Parses the values of Arrow's JSON type, and drops the nulls with which it pads structs."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list):
        return [_as_in_json(each, kind.value_type) for each in value]
    if isinstance(value, dict):
        is_map = hasattr(kind, "item_type")
        return {
            key: _as_in_json(each, kind.item_type if is_map else kind.field(key).type)
            for key, each in value.items()
            if is_map or each is not None
        }
    return value
