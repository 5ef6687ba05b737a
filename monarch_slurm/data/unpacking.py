"""Reads a file's bytes as they were before compression, and refuses one that is cut short."""

import bz2
import gzip
import io
import lzma
import zlib
from typing import Any, BinaryIO, cast

from monarch_slurm.errors import InputError
from monarch_slurm.hub.fetching import import_optional

# zstd has no limit on what one call returns, but this much input makes at most 32 MiB.
_ZSTD_INPUT_BYTES = 1024
_ZSTD_WINDOW_BYTES = 2**31  # `zstd --long=31`, as in the largest public dumps

COMPRESSIONS = ("gzip", "bzip2", "xz", "zstd")
READ_ERRORS = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError)
"""What reading a damaged file may raise."""


def open_decompressed(file: BinaryIO, packing: str | None) -> io.BufferedReader:
    if packing == "zstd":
        return io.BufferedReader(_Zstd(file))
    openers: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
    return cast(io.BufferedReader, openers[packing](file) if packing else file)


def damaged_error(path: str, error: Exception) -> InputError:
    reason = str(error).partition("\n")[0].rstrip(".")
    return InputError(f"{path} is damaged or truncated: {reason}. Fetch or copy it again.")


class _Zstd(io.RawIOBase):
    """The library's own reader takes a truncated file for a whole one."""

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
