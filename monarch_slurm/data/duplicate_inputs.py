"""Recognises an input file whose content an earlier one has, whether or not they are compressed."""

import hashlib

from monarch_slurm.data.formats import binary_format_of
from monarch_slurm.data.unpacking import COMPRESSIONS, READ_ERRORS, damaged_error, open_decompressed

_HEAD_BYTES = 2**16


class SeenFiles:
    """Reads the start of each file, and the whole of only those that start alike."""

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
