"""A checkpoint's `.metadata`, the pickle by which torch.distributed.checkpoint finds the tensors.

We write it for torch's tools, and read it only from checkpoints of format 1, which have no index.
Reading it runs no code from the checkpoint.
"""

import functools
import itertools
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata

from monarch_slurm import compat
from monarch_slurm.checkpoint import index
from monarch_slurm.checkpoint.index import Extent, SavedTensor, Series, StoredChunk
from monarch_slurm.errors import CheckpointError

METADATA_FILE = ".metadata"
_MOST_PLAIN_CHUNKS = 20_000


def shard_name(rank: int) -> str:
    """The name of a rank's file, as torch would choose it."""
    return f"__{rank}_0.distcp"


def rank_of_shard(name: str) -> int:
    """The rank that wrote the file of this name."""
    return int(name.split("_")[2])


def dtype_name(dtype: torch.dtype) -> str:
    """The name by which an index records a dtype."""
    return str(dtype).removeprefix("torch.")


def dtype_of(saved: SavedTensor) -> torch.dtype:
    """The dtype of a saved tensor. Raises CheckpointError if this torch lacks it."""
    if not isinstance(dtype := vars(torch).get(saved.dtype), torch.dtype):
        raise CheckpointError(
            f"{'.'.join(saved.path)} was saved as {saved.dtype}, which this torch does not have. "
            "Use the torch that saved it."
        )
    return dtype


class _CallOnLoad:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self._call


def _call_now(function: Callable[..., object], *arguments: object) -> object:
    return function(*arguments)


def dumps(tensors: Mapping[str, SavedTensor]) -> bytes:
    """Pickle torch's metadata for these tensors.

    torch wants several objects for each chunk, and a wide job has millions of chunks. The pickle
    of such a job has the standard library's iterators build them when it is loaded.
    """
    patterns = (pattern for tensor in tensors.values() for pattern, _ in tensor.parts)
    is_large = sum(series.length for p in patterns for series in p) > _MOST_PLAIN_CHUNKS
    call: Callable[..., Any] = _CallOnLoad if is_large else _call_now
    entry_class, name_of = compat.checkpoint_storage_class(), functools.cache(shard_name)

    @functools.cache
    def expand(pattern: tuple[Series, ...]) -> tuple[list[str], list[torch.Size], list[object]]:
        chunks = [(*s.at(n), s.shape) for s in pattern for n in range(s.length)]
        offsets = [torch.Size(at) for _, at, _ in chunks]
        sizes = [torch.Size(shape) for _, _, shape in chunks]
        boxes: list[object] = [*map(metadata.ChunkStorageMetadata, offsets, sizes)]
        return [name_of(rank) for rank, _, _ in chunks], offsets, boxes

    described: dict[str, Any] = {}
    entries: list[Iterable[object]] = []
    for key, tensor in tensors.items():
        all_boxes = []
        for pattern, extent in tensor.parts:
            names, offsets, boxes = expand(pattern)
            all_boxes.append(boxes)
            keys = call(map, metadata.MetadataIndex, call(itertools.repeat, key), offsets)
            start = call(itertools.repeat, extent.record_start)
            length = call(itertools.repeat, extent.record_length)
            entries.append(call(zip, keys, call(map, entry_class, names, start, length)))
        described[key] = metadata.TensorStorageMetadata(
            metadata.TensorProperties(dtype=dtype_of(tensor)),
            torch.Size(tensor.shape),
            call(list, call(itertools.chain, *all_boxes)),
        )
    content = metadata.Metadata(
        described,
        planner_data={key: tensor.path for key, tensor in tensors.items()},
        storage_data=call(dict, call(itertools.chain, *entries)),
        version=compat.checkpoint_version(),
    )
    return pickle.dumps(content)


class _Unpickler(pickle.Unpickler):
    """Builds only the plain records that torch.distributed.checkpoint describes tensors with."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or (module, name) in compat.checkpoint_metadata_globals():
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which could run code")


def read_as_index(directory: Path) -> bytes:
    """Build the index of a checkpoint of format 1. Raises CheckpointError if it could run code."""
    with (directory / METADATA_FILE).open("rb") as file:
        try:
            content = _Unpickler(file).load()
            if not isinstance(content, metadata.Metadata):
                raise pickle.UnpicklingError(f"it holds a {type(content).__name__}")
            by_rank = _chunks_by_rank(content)
        except OSError:
            raise
        except Exception as error:  # a malformed pickle may raise any exception
            raise CheckpointError(
                f"{directory / METADATA_FILE} is not loaded: {error}. It is not as monarch-slurm "
                "wrote it, so use another checkpoint."
            ) from None
    return index.merge(s for rank, own in by_rank.items() for s in index.describe(rank, own))


def _chunks_by_rank(content: Any) -> dict[int, list[StoredChunk]]:
    by_rank = defaultdict(list)
    for key, tensor in content.state_dict_metadata.items():
        whole = content.planner_data[key], dtype_name(tensor.properties.dtype), (*tensor.size,)
        for chunk in tensor.chunks:
            entry = content.storage_data[metadata.MetadataIndex(key, chunk.offsets)]
            extent = Extent(0, entry.offset, entry.length)
            stored = StoredChunk(*whole, (*chunk.offsets,), (*chunk.sizes,), extent)
            by_rank[rank_of_shard(entry.relative_path)].append(stored)
    return by_rank
