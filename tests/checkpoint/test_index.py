"""The index finds any part of a tensor, for us and for torch, and stays small in a wide job."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from monarch_slurm.checkpoint import dcp_metadata, index, reader, storage
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.index import Extent, StoredChunk
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.staging import Stager

PATH = ("model", "w")
WEIGHTS = torch.arange(7.0 * 6 * 2).view(7, 6, 2)


def cuts(length):
    inner = st.sets(st.integers(1, length - 1), max_size=3)
    return inner.map(
        lambda at: [*itertools.starmap(slice, itertools.pairwise([0, *sorted(at), length]))]
    )


def write(directory, boxes):
    """Each rank saves one box of WEIGHTS."""
    checkpoint, shards = Checkpoint(1, 1, directory / "saved"), []
    for rank, (rows, columns) in enumerate(boxes):
        [chunk] = Stager(
            {PATH: (own := WEIGHTS[rows, columns].clone(memory_format=torch.contiguous_format))}
        ).chunks
        chunk = replace(chunk, full_shape=(*WEIGHTS.shape,), offsets=(rows.start, columns.start, 0))
        shards.append(storage.write_shard([chunk], [own], checkpoint.partial, rank))
    storage.write_metadata(checkpoint, shards, Position())
    return checkpoint.partial


@settings(max_examples=15, deadline=None)
@given(cuts(7), cuts(6), cuts(7), cuts(6), st.randoms())
def test_any_part_loads_from_any_layout(
    tmp_path_factory, rows, columns, new_rows, new_columns, random
):
    boxes = [*itertools.product(rows, columns)]
    if random.random() < 0.5:
        random.shuffle(boxes)
    source = storage.CheckpointReader(write(tmp_path_factory.mktemp("layout"), boxes))
    with pytest.MonkeyPatch.context() as patch:
        for box in itertools.product(new_rows, new_columns):
            own = torch.zeros(WEIGHTS[box].shape, dtype=random.choice([torch.float32, torch.int16]))
            if random.random() < 0.3:
                own = own.transpose(0, 1).contiguous().transpose(0, 1)
            shard = own, (box[0].start, box[1].start, 0)
            patch.setattr(reader, "local_shard", lambda _, shard=shard: shard)
            storage.load({PATH: WEIGHTS}, source)
            assert own.tolist() == WEIGHTS[box].tolist()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("most_plain_chunks", [0, 100])
def test_torch_reads_the_metadata_of_narrow_and_wide_jobs(tmp_path, monkeypatch, most_plain_chunks):
    monkeypatch.setattr(dcp_metadata, "_MOST_PLAIN_CHUNKS", most_plain_chunks)
    rows, columns = [slice(0, 3), slice(3, 6), slice(6, 7)], [slice(0, 3), slice(3, 6)]
    directory = write(tmp_path, itertools.product(rows, columns))
    assert (b"itertools" in (directory / ".metadata").read_bytes()) == (not most_plain_chunks)
    dcp.load(state := {"model": {"w": torch.zeros(7, 6, 2)}}, checkpoint_id=directory, no_dist=True)
    assert torch.equal(state["model"]["w"], WEIGHTS)


def patterns_of(shards, tensor):
    """Tensor parallelism cuts one weight by rows and one by columns, and FSDP cuts their rows."""
    sections, side = [], 4096
    for shard, part in itertools.product(range(shards), range(tensor)):
        rows, columns = side // shards, side // tensor
        boxes = {
            "by_rows": (((part * shards + shard) * rows // tensor, 0), (rows // tensor, side)),
            "by_columns": ((shard * rows, part * columns), (rows, columns)),
        }
        chunks = [
            StoredChunk((n,), "float32", (side, side), *b, Extent(0)) for n, b in boxes.items()
        ]
        sections += index.describe(shard * tensor + part, chunks)
    saved = index.parse(index.merge(sections)).values()
    return [len(pattern) for tensor in saved for pattern, _ in tensor.parts]


@pytest.mark.parametrize("tensor", [1, 4])
def test_the_index_does_not_grow_with_the_shards(tensor):
    assert patterns_of(256, tensor) == patterns_of(4, tensor) == [tensor, tensor]
