"""Writes checkpoints in the format of torch.distributed.checkpoint (DCP), and loads any state.

Each rank writes and reads on its own, with no collective, and the controller adds the metadata.
Loading runs no code from a checkpoint, although its `.metadata` is a pickle.
"""

import hashlib
import math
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
from monarch_slurm.checkpoint.staging import Chunk, StatePath, local_shard
from monarch_slurm.errors import CheckpointError
from monarch_slurm.fault_points import FaultPoint, reach
from monarch_slurm.rundir import replace_file

METADATA_FILE = ".metadata"


class _Unpickler(pickle.Unpickler):
    """Builds only the plain records that torch.distributed.checkpoint describes tensors with."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in compat.checkpoint_metadata_globals():
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")


def read_metadata(directory: Path) -> dcp.Metadata:
    """Read a checkpoint's `.metadata`, and raise CheckpointError if it could run code."""
    with (directory / METADATA_FILE).open("rb") as file:
        try:
            content = _Unpickler(file).load()
            if not isinstance(content, dcp.Metadata):
                raise pickle.UnpicklingError(f"it holds a {type(content).__name__}")
        except OSError:
            raise
        except Exception as error:  # a malformed pickle may raise any exception
            raise CheckpointError(
                f"{directory / METADATA_FILE} is not loaded: {error}. It is not as monarch-slurm "
                "wrote it, so use another checkpoint."
            ) from None
    return content


class Reader(dcp.StorageReader):
    """Storage that `load` can read a state from: a checkpoint on disk, or a memory snapshot."""

    name: str
    full_name: str
    """What error messages call it. For a checkpoint, these are its folder's name and path."""
    metadata: dcp.Metadata
    """The constructor reads this, since `dcp.load` would hide the reason for a failure."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self.metadata

    def select(self, state: Mapping[StatePath, torch.Tensor]) -> None:
        """Make `metadata` list at least the chunks that this rank's shards of `state` overlap."""


class CheckpointReader(Reader, dcp.FileSystemReader):
    """Reads a checkpoint's folder, and runs no code from it.

    torch's own reader unpickles the metadata unchecked, but loads tensors with `weights_only`.
    """

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.name, self.full_name = directory.name, str(directory)
        self.metadata = read_metadata(directory)


@dataclass(frozen=True)
class ShardFile:
    """A rank's file, and the offset and length of each chunk in it."""

    file: FileRecord
    chunks: list[tuple[Chunk, int, int]]


class _HashingWriter:
    """A file for `torch.save` that counts and hashes what is written to it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.digest = hashlib.sha256()
        self.length = 0
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        # torch would turn an error into one that hides the cause, so it is kept in `error`.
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
) -> ShardFile:
    """Write a rank's staged tensors to its file in `directory`, and sync it to disk."""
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
    return ShardFile(FileRecord(name, writer.length, writer.digest.hexdigest()), placed)


def write_metadata(checkpoint: Checkpoint, shards: list[ShardFile], position: Position) -> None:
    """Write the metadata and the manifest beside the shards of an unfinished checkpoint."""
    index = pickle.dumps(
        build_metadata(
            (chunk, compat.checkpoint_storage_entry(shard.file.name, start, length))
            for shard in shards
            for chunk, start, length in shard.chunks
        )
    )
    replace_file(checkpoint.partial / METADATA_FILE, index)
    index_record = FileRecord(METADATA_FILE, len(index), hashlib.sha256(index).hexdigest())
    Manifest(position, [*(shard.file for shard in shards), index_record]).write(checkpoint.partial)


def build_metadata(locations: Iterable[tuple[Chunk, object]]) -> dcp.Metadata:
    """Build DCP's metadata from chunks, each paired with the location that its reader uses."""
    tensors: dict[str, Any] = {}
    paths: dict[str, StatePath] = {}
    by_index: dict[metadata.MetadataIndex, object] = {}
    for chunk, location in locations:
        key = ".".join(chunk.path)
        if key not in tensors:
            properties = metadata.TensorProperties(dtype=chunk.dtype)
            shape = torch.Size(chunk.full_shape)
            tensors[key] = metadata.TensorStorageMetadata(properties, shape, [])
            paths[key] = chunk.path
        parts, offsets = tensors[key].chunks, torch.Size(chunk.offsets)
        by_index[metadata.MetadataIndex(key, offsets, len(parts))] = location
        parts.append(metadata.ChunkStorageMetadata(offsets, torch.Size(chunk.shape)))
    return dcp.Metadata(
        tensors, planner_data=paths, storage_data=by_index, version=compat.checkpoint_version()
    )


def as_reader(source: Path | Reader) -> Reader:
    """Open the checkpoint at a path, or return a reader unchanged."""
    return CheckpointReader(source) if isinstance(source, Path) else source


def saved_shapes(source: Path | Reader) -> dict[str, list[int]]:
    """The full shape of each saved tensor, by its dotted key."""
    index = as_reader(source).metadata.state_dict_metadata
    return {key: list(getattr(entry, "size", ())) for key, entry in index.items()}


def find_mismatch(
    state: Mapping[StatePath, torch.Tensor], saved: dict[str, list[int]]
) -> str | None:
    """Describe the first difference in names or shapes. torch would ignore extra saved keys."""
    live = {".".join(path): list(t.shape) for path, t in state.items() if t.numel()}
    for key in live | saved:
        if saved.get(key) != live.get(key):
            return f"{key} was {saved.get(key, 'absent')} and is now {live.get(key, 'absent')}"
    return None


class _LocalShardPlanner(dcp.DefaultLoadPlanner):
    """Plans the reads that fill this rank's shard of each tensor, without asking other ranks."""

    def __init__(self, state: Mapping[StatePath, torch.Tensor]) -> None:
        super().__init__()
        self._tensors = {".".join(path): tensor for path, tensor in state.items() if tensor.numel()}
        self._locals: dict[str, torch.Tensor] = {}

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        plan = []
        for key, tensor in self._tensors.items():
            saved = self.metadata.state_dict_metadata.get(key)
            if not isinstance(saved, metadata.TensorStorageMetadata) or saved.size != tensor.shape:
                raise ValueError(f"The checkpoint has no {key} of shape {list(tensor.shape)}.")
            local, offsets = local_shard(tensor)
            if not local.numel():
                continue
            chunk = metadata.ChunkStorageMetadata(torch.Size(offsets), local.shape)
            reads = create_read_items_for_chunk_list(key, saved, [chunk])
            missing = local.numel() - sum(math.prod(read.lengths) for read in reads)
            if missing > 0:  # torch would leave those values as they are
                raise ValueError(f"The saved {key} lacks {missing} of this rank's values.")
            self._locals[key] = local
            plan += reads
        return dcp.LoadPlan(plan)

    def lookup_tensor(self, index: metadata.MetadataIndex) -> torch.Tensor:
        return self._locals[index.fqn]


def load(state: Mapping[StatePath, torch.Tensor], source: Path | Reader) -> None:
    """Fill this rank's shard of each tensor in place, whatever layout saved it.

    Every restore, from disk or from memory, comes through here. It calls no collective.
    """
    reader, planner = as_reader(source), _LocalShardPlanner(state)
    reader.select(state)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # no_dist warns
            dcp.load({}, storage_reader=reader, planner=planner, no_dist=True)
    except dcp.CheckpointException as wrapper:
        # The wrapper is not an Exception, and hides whether a disk, a node or a GPU has failed.
        [(error, _)] = wrapper.failures.values()
        raise error from None
