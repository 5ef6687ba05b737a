"""Writes and reads the files of a checkpoint, in the format of torch.distributed.checkpoint (DCP).

Each rank writes its own file, with no collective, and the controller adds the metadata. Besides
DCP's `.metadata`, there is an `.index`, from which we restore. It begins with the number of ranks
and the checksum of each rank's file, at a fixed place, and ends in what `index.merge` returns.
Reading verifies every byte that it uses, and runs no code from the checkpoint.
"""

import ctypes
import hashlib
import io
import os
import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

import numpy as np
import torch

from monarch_slurm.checkpoint import dcp_metadata, index
from monarch_slurm.checkpoint.block_files import (
    THREADS,
    BlockChecksum,
    BlockReader,
    DamagedFileError,
    read_or_blame,
    write_blocks,
)
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.dcp_metadata import METADATA_FILE, rank_of_shard, shard_name
from monarch_slurm.checkpoint.index import Extent, IndexedCheckpoint, Section
from monarch_slurm.checkpoint.manifest import FileRecord, Manifest, Position, find_damage
from monarch_slurm.checkpoint.reader import Read, Reader, scatter
from monarch_slurm.checkpoint.staging import Chunk, StatePath
from monarch_slurm.fault_points import FaultPoint, reach
from monarch_slurm.rundir import replace_file

INDEX_FILE = ".index"
_RANK_COUNT = struct.Struct("<Q")
_FILE_CHECKSUM = struct.Struct("<QQ32s")


@dataclass(frozen=True)
class ShardFile:
    """A rank's file, and the description of the chunks in it."""

    file: FileRecord
    sections: list[Section]


class _Record:
    """What `torch.save` writes for a tensor: a header, the tensor's own memory, and a trailer."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._address, self._size = tensor.data_ptr(), tensor.nbytes
        self._header, self._trailer, self._values_seen = bytearray(), bytearray(), 0
        torch.save(tensor, cast(IO[bytes], self))
        assert self._values_seen == self._size, "torch.save has copied or changed the values."
        values = (ctypes.c_char * self._size).from_address(self._address)
        self.pieces = [memoryview(p).cast("B") for p in (self._header, values, self._trailer)]

    def write(self, data: bytes) -> int:
        if 0 <= np.frombuffer(data, np.uint8).ctypes.data - self._address < self._size:
            self._values_seen += len(data)
        else:
            (self._trailer if self._values_seen else self._header).extend(data)
        return len(data)

    def flush(self) -> None:
        pass


def write_shard(
    chunks: list[Chunk], copies: list[torch.Tensor], directory: Path, rank: int
) -> ShardFile:
    """Write a rank's staged tensors to its file in `directory` with several threads, and sync."""
    path = directory / shard_name(rank)
    directory.mkdir(exist_ok=True)
    pieces: list[memoryview] = []
    stored, start = [], 0
    with path.open("wb") as file, ThreadPoolExecutor(THREADS, "checkpoint writer") as threads:
        for chunk, record in zip(chunks, threads.map(_Record, copies), strict=True):
            reach(FaultPoint.SHARD_TENSOR_WRITE, path)
            length = sum(map(len, record.pieces))
            stored.append(chunk.stored_at(Extent(start + len(record.pieces[0]), start, length)))
            pieces += record.pieces
            start += length
        size, block, digest = write_blocks(file.fileno(), pieces, threads)
        os.fsync(file.fileno())
    return ShardFile(FileRecord(path.name, size, digest.hex(), block), index.describe(rank, stored))


def write_metadata(checkpoint: Checkpoint, shards: list[ShardFile], position: Position) -> None:
    """Write the metadata and the manifest beside the shards of an unfinished checkpoint."""
    records = [shard.file for shard in shards]
    by_rank = {rank_of_shard(record.name): record for record in records}
    checksums = [bytes(_FILE_CHECKSUM.size)] * (max(by_rank) + 1)
    for rank, record in by_rank.items():
        checksums[rank] = _FILE_CHECKSUM.pack(*record.block_checksum)
    merged = index.merge(section for shard in shards for section in shard.sections)
    contents = {
        INDEX_FILE: b"".join([_RANK_COUNT.pack(len(checksums)), *checksums, merged]),
        METADATA_FILE: dcp_metadata.dumps(index.parse(merged)),
    }
    for name, content in contents.items():
        replace_file(checkpoint.partial / name, content)
        records.append(FileRecord(name, len(content), hashlib.sha256(content).hexdigest()))
    Manifest(position, records).write(checkpoint.partial)


def read_index(directory: Path, manifest: Manifest) -> IndexedCheckpoint:
    """Verify the metadata and read the index. For format 1, only build it from the metadata."""
    record = next((record for record in manifest.files if record.name == INDEX_FILE), None)
    if record is None:
        built = read_or_blame(METADATA_FILE, lambda: dcp_metadata.read_as_index(directory))
        return IndexedCheckpoint(directory, built, has_block_checksums=False)
    if damage := find_damage(directory, [r for r in manifest.files if r.name == METADATA_FILE]):
        raise DamagedFileError(damage.name, damage.problem)
    content = read_or_blame(INDEX_FILE, (directory / INDEX_FILE).read_bytes)
    if hashlib.sha256(content).hexdigest() != record.sha256:
        raise DamagedFileError(INDEX_FILE, "does not match its checksum")
    [ranks] = _RANK_COUNT.unpack_from(content)
    return IndexedCheckpoint(directory, content[_checksum_at(ranks) :], has_block_checksums=True)


def _checksum_at(rank: int) -> int:
    return _RANK_COUNT.size + rank * _FILE_CHECKSUM.size


class CheckpointReader(Reader):
    """Reads a checkpoint's folder, and raises DamagedFileError if what it reads is damaged."""

    def __init__(self, source: Path | IndexedCheckpoint) -> None:
        if isinstance(source, Path):
            source = read_index(source, Manifest.read(source))
        super().__init__(source.index)
        self._directory, self._has_block_checksums = source.directory, source.has_block_checksums
        self.name, self.full_name = source.directory.name, str(source.directory)
        self._opened: dict[int, tuple[BlockChecksum, bytes | None]] = {}

    def read_from(self, rank: int, reads: list[Read]) -> None:
        if self._has_block_checksums:
            super().read_from(rank, reads)
            return
        with (self._directory / shard_name(rank)).open("rb") as file:
            for read in reads:
                file.seek(read.source.extent.record_start)
                record = io.BytesIO(file.read(read.source.extent.record_length))
                read.target.copy_(read.part_of(torch.load(record, "cpu", weights_only=True)))

    def read_bytes(self, rank: int, targets: list[tuple[int, torch.Tensor]]) -> None:
        checksum, table = self._opened.get(rank) or (self._checksum_of(rank), None)
        with BlockReader(self._directory / shard_name(rank), checksum, table) as file:
            self._opened[rank] = checksum, file.table
            scatter(file.spans((at, at + target.numel()) for at, target in targets), targets)

    def _checksum_of(self, rank: int) -> BlockChecksum:
        """The index was verified as a whole. If we misread it now, the rank's file fails."""

        def read() -> bytes:
            with (self._directory / INDEX_FILE).open("rb", buffering=0) as file:
                return os.pread(file.fileno(), _FILE_CHECKSUM.size, _checksum_at(rank))

        entry = read_or_blame(INDEX_FILE, read)
        checksum = BlockChecksum(*_FILE_CHECKSUM.unpack(entry.ljust(_FILE_CHECKSUM.size, b"\0")))
        if not checksum.block_bytes:
            raise DamagedFileError(INDEX_FILE, f"has no checksum for {shard_name(rank)}")
        return checksum


def as_reader(source: Path | Reader) -> Reader:
    """Open the checkpoint at a path, or return a reader unchanged."""
    return CheckpointReader(source) if isinstance(source, Path) else source


def saved_shapes(source: Path | Reader) -> dict[str, list[int]]:
    """The full shape of each saved tensor, by its dotted key."""
    return {key: list(saved.shape) for key, saved in as_reader(source).tensors.items()}


def find_mismatch(
    state: Mapping[StatePath, torch.Tensor], saved: dict[str, list[int]]
) -> str | None:
    """Describe the first difference in names or shapes. `load` would ignore extra saved keys."""
    live = {".".join(path): list(t.shape) for path, t in state.items() if t.numel()}
    for key in live | saved:
        if saved.get(key) != live.get(key):
            return f"{key} was {saved.get(key, 'absent')} and is now {live.get(key, 'absent')}"
    return None


def load(state: Mapping[StatePath, torch.Tensor], source: Path | Reader) -> None:
    """Fill this rank's shard of each tensor in place, whatever layout saved it.

    It calls no collective. To share the reading with other ranks, use `SharedLoad`.
    """
    reader = as_reader(source)
    reader.fill(reader.plan(state))
