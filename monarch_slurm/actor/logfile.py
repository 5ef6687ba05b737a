"""A log that a flood of output cannot make fill the disk."""

import contextlib
import os
from pathlib import Path
from typing import IO

MAX_BYTES = 128 * 1024 * 1024


class CappedLog:
    """A full file takes the place of `NAME.1`. Several of these may append to one path."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: IO[bytes] | None = None

    def write(self, data: bytes) -> None:
        try:
            while (file := self._opened()) and os.fstat(file.fileno()).st_size >= MAX_BYTES:
                with contextlib.suppress(FileNotFoundError):  # another writer was quicker
                    if os.path.samestat(os.fstat(file.fileno()), self._path.stat()):
                        self._path.replace(f"{self._path}.1")
                self.close()
            file.write(data)
        except OSError:  # a full or absent disk must not stop the writer
            self.close()

    def close(self) -> None:
        if file := self._file:
            self._file = None
            with contextlib.suppress(OSError):
                file.close()

    def _opened(self) -> IO[bytes]:
        self._file = self._file or self._path.open("ab", buffering=0)
        return self._file
