"""Tells whether an input file holds text, JSON or Parquet, and opens it if it is compressed.

Anything else is refused, since it would otherwise be trained on as text: archives, binary formats,
tables, and what a failed download leaves.
"""

import bz2
import contextlib
import csv
import enum
import gzip
import io
import itertools
import json
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from monarch_slurm.data.hub import import_optional
from monarch_slurm.errors import InputError

# zstd has no limit on what one call returns, but this much input makes at most 32 MiB.
_ZSTD_INPUT_BYTES = 1024
_ZSTD_WINDOW_BYTES = 2**31  # `zstd --long=31`, as in the largest public dumps

COMPRESSIONS = ("gzip", "bzip2", "xz", "zstd")
_HEAD_BYTES = 2**16

_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "xz": rb"\xfd7zXZ\0",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "Parquet": rb"PAR1\x15",
    "zip": rb"PK\x03\x04",
    "Arrow": rb"ARROW1\0|\xff\xff\xff\xff",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "RAR": rb"Rar!\x1a\x07",
    "LZ4": rb"\x04\x22\x4d\x18",
    "PDF": rb"%PDF-\d\.\d",
    "NumPy": rb"\x93NUMPY",
    "pickle": rb"\x80[\x04\x05]\x95|\x80[\x02\x03][\]}]q",
    "HDF5": rb"\x89HDF\r\n",
    "SQLite": rb"SQLite format 3\0",
    "Avro": rb"Obj\x01",
    "PNG": rb"\x89PNG\r\n",
    "JPEG": rb"\xff\xd8\xff",
    "Megatron index": rb"MMIDIDX\0",
    "Microsoft Office": rb"\xd0\xcf\x11\xe0",
}
_TAR = (b"ustar\x0000", b"ustar  \0")
_LFS_POINTER = re.compile(r"version https://git-lfs\.github\.com/spec/v1\s+oid ")
_WEB_PAGE = re.compile(r"(<\?xml[^>]*>\s*)?<(!doctype\s+html|html[\s>]|Error>)", re.IGNORECASE)
_NOT_FOUND = re.compile(
    r"(40[134]:? )?(entry )?(not found|forbidden|unauthorized)\s*", re.IGNORECASE
)

_COMPRESSED_SUFFIX = r"\.(gz|gzip|zst|zstd|xz|bz2)"
_BINARY_NAME = re.compile(
    rf"({_COMPRESSED_SUFFIX}|\.(parquet|pq|arrow|feather|zip|tar|tgz|7z|rar|lz4|npy|npz|pkl|h5"
    r"|safetensors|tfrecord|mds|pdf|xlsx?|docx?|epub))$",
    re.IGNORECASE,
)
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jsonlines")
_MARKUP_SUFFIXES = (".html", ".htm", ".xhtml", ".xml")

# An object with its first key, perhaps in an array; or an array of strings.
_JSON_RECORD = re.compile(r"""(\[\s*)*\{\s*("[^"\n]*"|'[^'\n]*')\s*:|\[\s*"(\\.|[^"\\\n])*"\s*,""")
_JSON_LINE = re.compile(r"\{.*\}\s*$")
_JSON_DOCUMENT = re.compile(r"\[|\{[ \t]*\r?\n")
_ANNOTATED_JSON = re.compile(r"""(//|#|```).*\s+\[\s*\{\s*"[^"\n]*"\s*:""")
_COLUMN_NAME = re.compile(r"([^\W\d][\w.:/()#-]*( [\w.:/()#-]+){0,2})?")
_TEXT_COLUMNS = {"text", "content", "prompt", "instruction", "messages", "conversations"}
_TITLE_ROWS = 3
_REGULAR_SHARE = 0.8


class Container(enum.Enum):
    """How the documents or records of an input file are laid out."""

    TEXT = "text"
    JSON_LINES = "JSON Lines"
    JSON = "JSON"
    """An array of records, or indented objects one after another."""
    PARQUET = "Parquet"


def format_of(path: str, has_only_records: bool = False) -> Container:
    """Tells a file's format from its first bytes and its name, or raises InputError."""
    packing = binary_format_of(path)
    if packing == "Parquet":
        return Container.PARQUET
    compression = packing if packing in COMPRESSIONS else None
    with open(path, "rb") as file, decompressed(path, file) as stream:
        head = stream.read(_HEAD_BYTES)
    _refuse_binary(path, head, compression)
    text = head.decode(encoding_of(head), "replace").lstrip().lstrip("\ufeff")
    suffix = os.path.splitext(re.sub(f"{_COMPRESSED_SUFFIX}$", "", path.lower()))[1]
    _refuse_failed_download(path, text, suffix)
    if not _holds_json(text):
        _refuse_table(path, text, suffix, is_whole=len(head) < _HEAD_BYTES)
        if not compression and (named := _BINARY_NAME.search(path)):
            found = f"starts with {text[:40]!r}" if head else "is empty"
            raise InputError(
                f"{path} is named as a {named[0]} file, but {found}. "
                "Fetch it again. If it is plain text, rename it."
            )
        if not (has_only_records or suffix in _JSON_SUFFIXES):
            return Container.TEXT
    is_document = _JSON_DOCUMENT.match(text) and not _is_mostly(_JSON_LINE, text)
    return Container.JSON if is_document else Container.JSON_LINES


def binary_format_of(path: str) -> str | None:
    """Returns the name of the file's compression or binary format, or None if it may be text."""
    with open(path, "rb") as file:
        return _binary_format(file.read(16))


def encoding_of(head: bytes) -> str:
    """Names the codec of a file that starts with `head`: UTF-8, unless it has a byte order mark."""
    # With four bytes, json also guesses from zero bytes, and would mistake binary files for UTF-16.
    return json.detect_encoding(head[:3])


def _binary_format(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


@contextlib.contextmanager
def decompressed(path: str, file: io.BufferedReader) -> Iterator[io.BufferedReader]:
    """Yields the file's content, decompressed if need be. Damage in it raises InputError."""
    openers: dict[str | None, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
    openers["zstd"] = lambda file: io.BufferedReader(_Zstd(file))
    opener = openers.get(_binary_format(file.peek(16)))
    try:
        yield opener(file) if opener else file
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise damaged_error(path, error) from None


def damaged_error(path: str, error: Exception) -> InputError:
    """Returns the error for an input file that cannot be read to its end."""
    reason = str(error).partition("\n")[0].rstrip(".")
    return InputError(f"{path} is damaged or truncated: {reason}. Fetch or copy it again.")


class _Zstd(io.RawIOBase):
    """Reads zstd frames. Unlike the library's own reader, it raises if the file is truncated."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._library = import_optional("zstandard", "A zstd file")
        self._frames = self._library.ZstdDecompressor(max_window_size=_ZSTD_WINDOW_BYTES)
        self._frame = self._frames.decompressobj()
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            left_over = self._frame.unused_data if self._frame.eof else b""
            packed = left_over or self._file.read(_ZSTD_INPUT_BYTES)
            if not packed and self._frame.eof:
                return 0
            if not packed:
                raise EOFError("it ends in the middle of a frame")
            if self._frame.eof:
                self._frame = self._frames.decompressobj()
            try:
                self._ready = memoryview(self._frame.decompress(packed))
            except self._library.ZstdError as error:
                raise OSError(str(error)) from None
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


def _refuse_binary(path: str, head: bytes, compression: str | None) -> None:
    if head[257:265] in _TAR:
        raise InputError(f"{path} is a tar archive. Unpack it, and give the files in it.")
    if head and not head.strip(b"\0"):
        raise InputError(
            f"{path} starts with only zero bytes, as an unfinished copy does. Fetch it again."
        )
    found = _binary_format(head)
    if found in ("Parquet", *COMPRESSIONS):
        raise InputError(f"{path} is a {found} file inside a {compression} file. Unpack it first.")
    if found:
        raise InputError(f"{path} is in the {found} format. Give text, JSON or Parquet files.")


def _refuse_failed_download(path: str, text: str, suffix: str) -> None:
    if _LFS_POINTER.match(text):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if _NOT_FOUND.fullmatch(text):
        raise InputError(f"{path} holds only a server's answer, {text.strip()!r}. Fetch it again.")
    if _WEB_PAGE.match(text) and suffix not in _MARKUP_SUFFIXES:
        raise InputError(
            f"{path} is a web page, such as a failed download leaves. Fetch it again. "
            "To train on the markup, name the file .html."
        )


def _holds_json(text: str) -> bool:
    """True if the text starts with a record, or if most of its lines do."""
    if _JSON_RECORD.match(text) or _ANNOTATED_JSON.match(text):
        return True
    return _is_mostly(_JSON_RECORD, text)


def _is_mostly(pattern: re.Pattern[str], text: str) -> bool:
    """True if more than half of the lines that are not blank start with the pattern."""
    lines = [line for line in text.split("\n") if line.strip()]
    return 2 * sum(bool(pattern.match(line)) for line in lines) > len(lines)


def _refuse_table(path: str, text: str, suffix: str, is_whole: bool) -> None:
    if suffix in (".csv", ".tsv") or any(_is_table(text, each, is_whole) for each in ",;\t|"):
        raise InputError(
            f"{path} is a table (CSV or TSV), whose header and other columns are not text to train "
            "on. Save it as JSON Lines or Parquet, as `pandas.read_csv(FILE).to_parquet(NEW)` does."
        )


def _is_table(text: str, delimiter: str, is_whole: bool) -> bool:
    """True if an early row names columns, and the rows after it have as many cells."""
    for index, header in enumerate(itertools.islice(_rows(text, delimiter), _TITLE_ROWS + 1)):
        is_familiar = not _TEXT_COLUMNS.isdisjoint(name.strip().lower() for name in header)
        # Prose has spaces after commas, so they are allowed only if a column has a familiar name.
        names = [name.strip() for name in header] if is_familiar else header
        if len(names) < 2 or not all(map(_COLUMN_NAME.fullmatch, names)):
            continue
        if not (names[-1] or (is_familiar and names[0])):  # Prose and Markdown may end in , or |.
            continue
        body = list(_rows(text, delimiter))[index + 1 : None if is_whole else -1]
        has_enough_rows = len(body) >= (int(is_whole) if is_familiar else 3) and header not in body
        regular = sum(len(row) == len(header) for row in body)
        if has_enough_rows and regular >= len(body) * (_REGULAR_SHARE if is_familiar else 1):
            return True
    return False


def _rows(text: str, delimiter: str) -> Iterator[list[str]]:
    lines = io.StringIO(text.replace("\0", ""), newline="")
    quoted = csv.reader(lines, delimiter=delimiter, skipinitialspace=f'{delimiter} "' in text)
    return (row for row in quoted if any(map(str.strip, row)))
