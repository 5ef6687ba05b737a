"""Writes and reads torch.distributed.checkpoint's format without any collective."""

import hashlib
import os
import pickle
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from monarch_slurm import compat
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import FileRecord, Manifest, Position
from monarch_slurm.checkpoint.metadata import METADATA_FILE, SafeReader, read_metadata
from monarch_slurm.checkpoint.staging import Chunk, StatePath, locate
from monarch_slurm.fault_points import FaultPoint, reach
from monarch_slurm.rundir import replace_file


@dataclass(frozen=True)
class Shard:
    """A rank's file, and the offset and length of each chunk in it."""

    file: FileRecord
    chunks: list[tuple[Chunk, int, int]]


class _HashingWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.digest = hashlib.sha256()
        self.length = 0
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        # torch would turn an error into one that hides the cause, so it waits in `error`.
        try:
            if self.error is None:
                self.digest.update(data)
                self.length += self._file.write(data)
        except OSError as error:
            self.error = error
        return len(data)

    def flush(self) -> None:
        pass


def write_shard(
    chunks: list[Chunk], copies: list[torch.Tensor], directory: Path, rank: int
) -> Shard:
    name = f"__{rank}_0.distcp"
    directory.mkdir(exist_ok=True)
    placed = []
    with (directory / name).open("wb") as file:
        writer = _HashingWriter(file)
        for chunk, tensor in zip(chunks, copies, strict=True):
            reach(FaultPoint.SHARD_TENSOR_WRITE, directory / name)
            start = writer.length
            torch.save(tensor, cast(IO[bytes], writer))
            if writer.error:
                raise writer.error
            placed.append((chunk, start, writer.length - start))
        file.flush()
        os.fsync(file.fileno())
    return Shard(FileRecord(name, writer.length, writer.digest.hexdigest()), placed)


def describe(checkpoint: Checkpoint, shards: list[Shard], position: Position) -> None:
    """Write the metadata and the manifest beside the shards of an unfinished checkpoint."""
    index = pickle.dumps(_merge(shards))
    replace_file(checkpoint.partial / METADATA_FILE, index)
    index_record = FileRecord(METADATA_FILE, len(index), hashlib.sha256(index).hexdigest())
    Manifest(position, [*(shard.file for shard in shards), index_record]).write(checkpoint.partial)


def _merge(shards: Iterable[Shard]) -> metadata.Metadata:
    tensors: dict[str, Any] = {}
    paths: dict[str, StatePath] = {}
    storage: dict[metadata.MetadataIndex, Any] = {}
    for shard in shards:
        for chunk, start, length in shard.chunks:
            key = ".".join(chunk.path)
            if key not in tensors:
                properties = metadata.TensorProperties(dtype=chunk.dtype)
                tensors[key] = metadata.TensorStorageMetadata(
                    properties, torch.Size(chunk.full_shape), []
                )
                paths[key] = chunk.path
            parts = tensors[key].chunks
            place = metadata.MetadataIndex(key, chunk.offsets, len(parts))
            storage[place] = compat.checkpoint_storage_entry(shard.file.name, start, length)
            parts.append(
                metadata.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.shape))
            )
    return metadata.Metadata(
        tensors, planner_data=paths, storage_data=storage, version=compat.checkpoint_version()
    )


def saved_shapes(directory: Path) -> dict[str, list[int]]:
    index = read_metadata(directory).state_dict_metadata
    return {key: list(getattr(entry, "size", ())) for key, entry in index.items()}


def find_mismatch(
    state: Mapping[StatePath, torch.Tensor], saved: dict[str, list[int]]
) -> str | None:
    """The first difference in names or shapes. torch would pass over what only the file has."""
    live = {".".join(path): list(t.shape) for path, t in state.items() if t.numel()}
    for key in live | saved:
        if saved.get(key) != live.get(key):
            return f"{key} was {saved.get(key, 'absent')} and is now {live.get(key, 'absent')}"
    return None


class _PartsPlanner(dcp.DefaultLoadPlanner):
    """Reads the part of each tensor that `locate` names."""

    def __init__(self, state: Mapping[StatePath, torch.Tensor]) -> None:
        super().__init__()
        self._tensors = {".".join(path): tensor for path, tensor in state.items() if tensor.numel()}

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        reads = []
        for key, tensor in self._tensors.items():
            saved = self.metadata.state_dict_metadata.get(key)
            if not isinstance(saved, metadata.TensorStorageMetadata) or saved.size != tensor.shape:
                raise ValueError(f"The checkpoint has no {key} of shape {list(tensor.shape)}.")
            local, offsets = locate(tensor)
            if local.numel():
                chunk = metadata.ChunkStorageMetadata(torch.Size(offsets), local.shape)
                reads += create_read_items_for_chunk_list(key, saved, [chunk])
        return dcp.LoadPlan(reads)

    def lookup_tensor(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return locate(self._tensors[index.fqn])[0]


def load(state: Mapping[StatePath, torch.Tensor], directory: Path) -> None:
    """Fill this rank's part of each tensor in place, whatever layout wrote the checkpoint."""
    reader = SafeReader(directory)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about no_dist
        dcp.load({}, storage_reader=reader, planner=_PartsPlanner(state), no_dist=True)
