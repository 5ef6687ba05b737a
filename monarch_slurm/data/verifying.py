"""Records the checksums of a run's data at its launch, and looks for changes when a job starts."""

import contextlib
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from monarch_slurm.data.checksums import (
    TABLE_HEADER,
    Checksums,
    checksums_of,
    require_known_format,
    stamp_of,
    table_bytes,
)
from monarch_slurm.data.megatron import megatron_bin_path
from monarch_slurm.data.parts import CheckedFile, Part
from monarch_slurm.data.prepared import PreparedManifest, require_intact

_TABLES = "checksums"
_REREAD_BYTES = 256 * 2**20
"""The most that a job reads while its nodes wait. Workers check the rest as they read it."""


def with_checksums(parts: list[Part], scratch: Path, known: Mapping[str, Checksums]) -> list[Part]:
    """Returns the parts with their `files`, and writes one table for all of them to `scratch`."""
    paths = [_files_of(part, scratch) for part in parts]
    absolute = {path: os.path.join(scratch, path) for group in paths for path in group}
    found = dict(zip(absolute, checksums_of([*absolute.values()], known), strict=True))
    files, offset = {}, len(TABLE_HEADER)
    for path, checksums in found.items():
        stamp = checksums.stamp if os.path.isabs(path) else ""
        files[path] = CheckedFile(path, checksums.size, checksums.digest, offset, stamp)
        offset += len(checksums.table)
    for part, group in zip(parts, paths, strict=True):
        if part.kind == "prepared":
            require_intact(
                part.path, PreparedManifest.read(scratch / part.path), [found[p] for p in group]
            )
    content = TABLE_HEADER + b"".join(checksums.table for checksums in found.values())
    table = f"{_TABLES}/{hashlib.sha256(content).hexdigest()[:16]}.crc"
    (scratch / _TABLES).mkdir(parents=True, exist_ok=True)
    (scratch / table).write_bytes(content)
    return [
        replace(part, table=table, files=[files[path] for path in group])
        for part, group in zip(parts, paths, strict=True)
    ]


def stored_checksums(parts: Sequence[Part], home: Path) -> dict[str, Checksums]:
    """By path, the checksums of an earlier launch. Those that are lost or damaged are left out."""
    _require_known_formats(parts, home)
    found, read_table = {}, cache(Path.read_bytes)
    for part in parts:
        with contextlib.suppress(OSError):
            for file in part.files:
                end = file.offset + table_bytes(file.size)
                table = read_table(home / part.table)[file.offset : end]
                if (checksums := Checksums(file.size, file.stamp, table)).digest == file.digest:
                    found[file.path] = checksums
    return found


def any_changed(parts: Sequence[Part], home: Path) -> bool:
    """Compares all sizes, and the content of files that may have been written since the launch."""
    _require_known_formats(parts, home)
    suspects, room = {}, _REREAD_BYTES
    for file in (file for part in parts for file in part.files):
        status = os.stat(path := os.path.join(home, file.path))
        if status.st_size != file.size:
            return True
        if stamp_of(status) != file.stamp and file.size <= room:
            suspects[path], room = file.digest, room - file.size
    return [checksums.digest for checksums in checksums_of([*suspects])] != [*suspects.values()]


def _require_known_formats(parts: Sequence[Part], home: Path) -> None:
    for table in {part.table for part in parts if part.table}:
        with contextlib.suppress(OSError):  # a launch writes a lost table again
            require_known_format(home / table)


def _files_of(part: Part, home: Path) -> list[str]:
    if part.kind == "prepared":
        return [
            f"{part.path}/{name}" for name in PreparedManifest.read(home / part.path).file_sizes()
        ]
    return [part.path, megatron_bin_path(part.path)] if part.kind == "megatron" else [part.path]
