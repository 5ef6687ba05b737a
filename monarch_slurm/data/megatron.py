"""Reads Megatron-LM's `.bin` and `.idx` pair in place."""

import os
import struct

import numpy as np

from monarch_slurm.data.arrays import Array, CheckedReader, FileArray
from monarch_slurm.errors import InputError

# Then come int32 lengths and int64 byte offsets, one for each sequence, and then each document's
# first sequence as int64, closed by the number of sequences.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def megatron_index_path(path: str) -> str | None:
    """The `.idx` of the pair that `path` belongs to, if it is named like a part of one."""
    prefix, suffix = os.path.splitext(path)
    return f"{prefix}.idx" if suffix in (".idx", ".bin") else None


def megatron_bin_path(index: str) -> str:
    return index.removesuffix(".idx") + ".bin"


class MegatronTokens:
    def __init__(self, opener: CheckedReader, index: str) -> None:
        dtype, sequences, documents = _read_header(opener, index)
        self._width = np.dtype(dtype).itemsize
        lengths = FileArray(opener, index, "<i4", sequences, _HEADER.size)
        self._offsets = FileArray(opener, index, "<i8", sequences, _HEADER.size + 4 * sequences)
        self._firsts = FileArray(opener, index, "<i8", documents, _HEADER.size + 12 * sequences)
        last = sequences - 1
        self.count = self._offsets[last] // self._width + lengths[last] if sequences else 0
        path = megatron_bin_path(index)
        size, expected = os.path.getsize(path), self.count * self._width
        if size != expected:
            raise InputError(
                f"{path} has {size} bytes, and its index describes {expected}. "
                "It is truncated or belongs to another index. Copy both files again."
            )
        self.read = FileArray(opener, path, dtype, self.count).read

    def document_starts(self, start: int, end: int) -> Array:
        first, last = self._offsets.places_of(start * self._width, end * self._width)
        sequences = self._firsts.read(*self._firsts.places_of(first, last))
        return self._offsets.read(first, last).take(sequences - first) // self._width


def _read_header(opener: CheckedReader, index: str) -> tuple[str, int, int]:
    if not os.path.exists(index):
        raise InputError(
            f"{megatron_bin_path(index)} has no {os.path.basename(index)} beside it. "
            "Megatron's data needs both files. If this is text, rename it."
        )
    header = opener.read(index, 0, min(_HEADER.size, os.path.getsize(index)))
    magic, version, code, sequences, documents = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
    if magic != _MAGIC or version != 1:
        raise InputError(
            f"{index} is not a Megatron index (MMIDIDX, version 1). "
            "Make it with Megatron's preprocess_data.py, or use `monarch-slurm data prepare`."
        )
    if os.path.getsize(index) < _HEADER.size + 12 * sequences + 8 * documents:
        raise InputError(f"{index} is truncated. Copy it again.")
    if code not in _DTYPES:
        raise InputError(f"{index} describes no integers (type {code}). Name an index of tokens.")
    return _DTYPES[code], sequences, documents
