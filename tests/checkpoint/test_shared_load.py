"""Replicas share out the reading of a checkpoint. Here they are threads of one process."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from monarch_slurm.checkpoint import shared_load, storage
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.shared_load import Peers, SharedLoad
from monarch_slurm.checkpoint.staging import Stager

STATE = {(f"w{n}",): torch.rand(300, 100 + 7 * n) for n in range(12)} | {
    ("step",): torch.tensor(3),
    ("mask",): torch.tensor([True, False, True]),
    ("half",): torch.rand(5).bfloat16(),
    ("filter",): torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
}


def save(directory, savers):
    checkpoint, shards = Checkpoint(1, 1, directory / "saved"), []
    for rank in range(savers):
        stage = Stager(dict([*STATE.items()][rank::savers]))
        stage.copy_to(copies := stage.views_of(stage.own_buffer()), None)
        shards.append(storage.write_shard(stage.chunks, copies, checkpoint.partial, rank))
    storage.write_metadata(checkpoint, shards, Position())
    return checkpoint.partial


@pytest.mark.parametrize(("savers", "replicas"), [(4, 4), (2, 4), (4, 3)])
def test_each_byte_is_read_once_and_reaches_every_replica(tmp_path, monkeypatch, savers, replicas):
    directory, counts, real = save(tmp_path, savers), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(n := real(*args)) or n)
    monkeypatch.setattr(shared_load, "_BUCKET_BYTES", 600_000)
    monkeypatch.setattr(shared_load, "_PIECE_BYTES", 100_000)
    meeting, sent = threading.Barrier(replicas, timeout=60), {}

    def restore(rank):
        def broadcast(flat, root):
            sent[rank] = flat
            meeting.wait()
            flat.copy_(sent[root])
            meeting.wait()

        state = {path: torch.zeros_like(tensor) for path, tensor in STATE.items()}
        load = SharedLoad(storage.CheckpointReader(directory))
        load.add(state, Peers(range(replicas), rank, torch.device("cpu"), broadcast))
        load.read()
        load.broadcast()
        return state

    with ThreadPoolExecutor(replicas) as threads:
        for state in threads.map(restore, range(replicas)):
            torch.testing.assert_close(state, STATE, rtol=0, atol=0)
    written = sum(path.stat().st_size for path in directory.glob("*.distcp"))
    assert 0.95 < sum(counts) / written < 1.05


def test_what_a_tensor_parallel_leader_saved_is_read_in_its_own_replica(tmp_path, monkeypatch):
    """Ranks 1 and 3 hold the same shards, some of which ranks 0 and 2 have saved."""
    reader, files = storage.CheckpointReader(save(tmp_path, 4)), []
    monkeypatch.setattr(reader, "read_from", lambda rank, reads: files.extend([rank] * len(reads)))
    load = SharedLoad(reader)
    load.add(STATE, Peers([1, 3], 1, torch.device("cpu"), None))
    load.read()
    assert files == [2] * 4 + [3] * 4
