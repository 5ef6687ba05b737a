"""Writes a prepared folder. Its files only grow, and the manifest says how much of them counts."""

import os
import zlib
from dataclasses import replace
from pathlib import Path

from monarch_slurm.data.arrays import split_range
from monarch_slurm.data.encoding import TokenizedChunk
from monarch_slurm.data.feed import InputChunk
from monarch_slurm.data.prepared import (
    DOCUMENTS_FILE,
    INPUT_LINE_BYTES,
    INPUTS_FILE,
    PreparedManifest,
)
from monarch_slurm.errors import InputError
from monarch_slurm.rundir import sync_directory


class ShardWriter:
    def __init__(self, folder: Path, manifest: PreparedManifest) -> None:
        self._folder = folder
        self.manifest = manifest
        self._unsynced: set[Path] = set()

    def rewind(self) -> None:
        """Drops what was written after the manifest was."""
        sizes = self.manifest.file_sizes()
        if self.manifest.checks_whole_inputs:
            sizes[INPUTS_FILE] = INPUT_LINE_BYTES * self.manifest.position.files
        for path in [*self._folder.glob("tokens-*"), *self._folder.glob(".*.tmp")]:
            if path.name not in sizes:
                path.unlink()
        for name, size in sizes.items():
            with open(self._folder / name, "ab") as file:
                if file.tell() < size:
                    raise InputError(f"{file.name} has lost data. Remove {self._folder}.")
                file.truncate(size)

    def append(self, encoded: TokenizedChunk, fed: InputChunk) -> None:
        before, tokens = self.manifest, encoded.tokens
        end, size = before.tokens + len(tokens), before.shard_tokens
        for number, start, stop in split_range(range(0, end + size, size), before.tokens, end):
            self._append(before.shard_name(number), tokens[: stop - start].tobytes())
            tokens = tokens[stop - start :]
        starts = (encoded.starts + before.tokens).astype("<u8").tobytes()
        self._append(DOCUMENTS_FILE, starts)
        self._append(INPUTS_FILE, fed.input_line)
        self.manifest = replace(
            before,
            position=fed.position,
            tokens=end,
            documents=before.documents + len(encoded.starts),
            tokens_crc=zlib.crc32(encoded.tokens.tobytes(), before.tokens_crc),
            documents_crc=zlib.crc32(starts, before.documents_crc),
            empty_records=before.empty_records + encoded.empty_records,
            bad_records=before.bad_records + len(encoded.problems),
            copied_files=before.copied_files + fed.is_copy,
        )

    def commit(self, *, finished: bool = False) -> None:
        while self._unsynced:
            with open(self._unsynced.pop(), "ab") as file:
                os.fsync(file.fileno())
        sync_directory(self._folder)
        self.manifest = replace(self.manifest, finished=finished)
        self.manifest.write(self._folder)

    def _append(self, name: str, content: bytes) -> None:
        if content:
            with open(self._folder / name, "ab") as file:
                file.write(content)
            self._unsynced.add(self._folder / name)
