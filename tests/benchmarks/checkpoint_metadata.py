"""The time that the controller and a rank spend on the metadata of Llama 3 70B's saved state.

python -m tests.benchmarks.checkpoint_metadata [--ranks 1024] [--with-torch]

The ranks are simulated: each has its real shards' shapes and its real description, and no values.
"""

import argparse
import functools
import pickle
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from monarch_slurm import compat
from monarch_slurm.checkpoint import index, storage
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.index import Extent, StoredChunk
from monarch_slurm.checkpoint.manifest import FileRecord, Manifest, Position
from monarch_slurm.checkpoint.shared_load import Peers, SharedLoad
from monarch_slurm.checkpoint.snapshot_store import HostInventory, ShardSnapshot, SlotId
from monarch_slurm.checkpoint.staging import Stager
from monarch_slurm.controller.snapshots import newest_whole
from monarch_slurm.recipe.parallel_dims import MAX_SAVERS, ParallelDims

DIM, KEYS, HIDDEN, VOCABULARY, LAYERS, PER_NODE = 8192, 1024, 28672, 128256, 80, 8
BLOCK = {  # each weight's shape, and the dimension that tensor parallelism cuts
    "self_attn.q_proj": ((DIM, DIM), 0),
    "self_attn.k_proj": ((KEYS, DIM), 0),
    "self_attn.v_proj": ((KEYS, DIM), 0),
    "self_attn.o_proj": ((DIM, DIM), 1),
    "mlp.gate_proj": ((HIDDEN, DIM), 0),
    "mlp.up_proj": ((HIDDEN, DIM), 0),
    "mlp.down_proj": ((DIM, HIDDEN), 1),
    "input_layernorm": ((DIM,), None),
    "post_attention_layernorm": ((DIM,), None),
}
WEIGHTS = {f"layers.{n}.{name}.weight": v for n in range(LAYERS) for name, v in BLOCK.items()} | {
    "embed_tokens.weight": ((VOCABULARY, DIM), 0),
    "norm.weight": ((DIM,), None),
    "lm_head.weight": ((VOCABULARY, DIM), 0),
}
SHARDED = {
    path: weight
    for name, weight in WEIGHTS.items()
    for path in [
        ("model", name),
        ("optimizer", "state", name, "exp_avg"),
        ("optimizer", "state", name, "exp_avg_sq"),
    ]
}
STEPS = {("optimizer", "state", name, "step"): ((), None) for name in WEIGHTS}


def box_of(shape, cut, layout, place):
    """The offsets and the shape of a rank's shard, or None if it does not save one."""
    offsets, sizes = [0] * len(shape), [*shape]
    shard, part = divmod(place, layout.tensor)
    if (cut is None and part) or (not shape and shard):
        return None
    for dim, parts, number in ((cut, layout.tensor, part), (0, layout.shard, shard)):
        if dim is not None and shape:
            first, end = (
                min(n * -(-sizes[dim] // parts), sizes[dim]) for n in (number, number + 1)
            )
            offsets[dim], sizes[dim] = offsets[dim] + first, end - first
    return None if 0 in sizes else (tuple(offsets), tuple(sizes))


def chunks_of(layout, rank):
    savers, chunks, start = min(layout.replicate, MAX_SAVERS), [], 0
    box = functools.cache(lambda weight: box_of(*weight, layout, layout.rank_in_replica(rank)))
    for path, weight in [*(SHARDED | STEPS).items()][layout.replica_of(rank) % savers :: savers]:
        if box(weight):
            length = 4 * torch.Size(box(weight)[1]).numel() + 1577  # with torch.save's framing
            extent = Extent(start + 704, start, length)
            chunks.append(StoredChunk(path, "float32", weight[0], *box(weight), extent))
            start += length
    return chunks


def live_state(layout):
    """Rank 0's tensors, without values."""
    mesh = init_device_mesh("cpu", (layout.replicate, layout.shard, layout.tensor))
    state = {path: torch.empty((), device="meta") for path in STEPS}
    for path, (shape, cut) in SHARDED.items():
        whole = torch.empty(shape, device="meta")
        local = torch.empty(box_of(shape, cut, layout, 0)[1], device="meta")
        across = torch.distributed.tensor.Replicate()
        placements = [across, Shard(0), across if cut is None else Shard(cut)]
        state[path] = DTensor.from_local(
            local, mesh, placements, shape=shape, stride=whole.stride()
        )
    return state


def timed(work):
    """Returns the result, and the seconds on the clock and on the CPU."""
    began, used = time.perf_counter(), time.process_time()
    return work(), (time.perf_counter() - began, time.process_time() - used)


def measure(layout, folder, with_torch):
    savers, state = min(layout.replicate, MAX_SAVERS), live_state(layout)
    writers = range(savers * layout.per_replica)
    sections = [index.describe(rank, chunks_of(layout, rank)) for rank in writers]
    records = (FileRecord(f"__{rank}_0.distcp", 2**30, "0" * 64, 2**20) for rank in writers)
    answers = [*map(pickle.dumps, map(storage.ShardFile, records, sections))]
    first = ShardSnapshot(SlotId(1, 0, 0, 1), layout, Position(), b"", savers)
    inventories = {
        host: pickle.dumps(
            HostInventory(
                {first.key: [[at, at + PER_NODE]]},
                [] if host else [first],
                0,
                [(first.key, section) for own in sections[at : at + PER_NODE] for section in own],
            )
        )
        for host, at in enumerate(range(0, layout.workers, PER_NODE))
    }
    (checkpoint := Checkpoint(1, 1, folder / "saved")).partial.mkdir()

    def describe():
        chunks = [chunk.stored_at(Extent(0)) for chunk in Stager(state).chunks]
        return pickle.dumps(index.describe(0, chunks))

    def commit():
        storage.write_metadata(checkpoint, [*map(pickle.loads, answers)], Position())

    def open_checkpoint():
        return pickle.dumps(
            storage.read_index(checkpoint.partial, Manifest.read(checkpoint.partial))
        )

    def plan_reads():
        load = SharedLoad(storage.CheckpointReader(pickle.loads(message)))
        load.add({p: state[p] for p in SHARDED}, Peers(layout.peers_of(0), 0, None, None))
        load.add({p: state[p] for p in STEPS}, Peers(range(layout.workers), 0, None, None))

    def find_snapshot():
        return pickle.dumps(
            newest_whole({h: pickle.loads(held) for h, held in inventories.items()})
        )

    seconds = {"a rank, saving": timed(describe)[1], "the controller, saving": timed(commit)[1]}
    message, seconds["the controller, restoring from disk"] = timed(open_checkpoint)
    seconds["the controller, restoring from memory"] = timed(find_snapshot)[1]
    seconds["a rank, restoring"] = timed(plan_reads)[1]
    chunks = sum(
        len([*saved.locate([0] * len(saved.shape), saved.shape)])
        for saved in storage.CheckpointReader(checkpoint.partial).tensors.values()
    )
    print(
        f"{layout.replicate} x {layout.shard} x {layout.tensor} (replicas, shards, tensor): "
        f"{chunks:,} chunks; each rank is sent {len(message) / 1e3:.0f} kB"
    )
    for name, (taken, used) in seconds.items():
        print(f"  {name}: {taken:.2f} s, {used:.2f} s of CPU (target: under 2)")
    if with_torch:
        read, (taken, _) = timed(dcp.FileSystemReader(checkpoint.partial).read_metadata)
        assert len(read.storage_data) == chunks
        print(f"  torch's own reader, for comparison: {taken:.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024, help="a multiple of 64")
    parser.add_argument("--with-torch", action="store_true", help="also load it as torch does")
    arguments = parser.parse_args()
    compat.init_fake_process_group(ranks := arguments.ranks)
    for sizes in ((1, ranks, 1), (1, ranks // 8, 8), (8, ranks // 8, 1), (ranks // 8, 8, 1)):
        with tempfile.TemporaryDirectory() as folder:
            measure(ParallelDims(*sizes), Path(folder), arguments.with_torch)


if __name__ == "__main__":
    main()
