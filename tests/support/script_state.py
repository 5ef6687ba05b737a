"""For tests of a script's state: writes it as a checkpoint without a run, and finds torchdata."""

import importlib
import os

import pytest
import torch
import torch.distributed as dist

from monarch_slurm.checkpoint import storage
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.saver import Saver
from monarch_slurm.checkpoint.staging import Stager


def import_stateful_dataloader():
    load = importlib.import_module if os.environ.get("REQUIRE_TORCHDATA") else pytest.importorskip
    return load("torchdata.stateful_dataloader")


def save(state, directory):
    rank, workers = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    directory.parent.mkdir(exist_ok=True)
    checkpoint = Checkpoint(0, 0, directory)
    saver = Saver(Stager(state.capture()), rank, torch.device("cpu"))
    written = [saver.save(checkpoint.partial, Position(), b"", {}).result()] * workers
    saver.close()
    if workers > 1:
        dist.all_gather_object(written, written[0])
    if rank == 0:
        storage.write_metadata(checkpoint, written, position=Position())
        checkpoint.publish()
    if workers > 1:
        dist.barrier()
