"""On three ranks: DDP scripts that are saved and restored end as plain torch does, bit for bit.

Two ranks could not show the order of a sum.
"""

import contextlib
import random
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from monarch_slurm.checkpoint.script_state import ScriptState
from monarch_slurm.checkpoint.storage import CheckpointReader
from tests.support.script_state import save

STEPS = 8


class Network(nn.Module):
    """Its layers are used in another order than they are defined in."""

    def __init__(self, is_sparse):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(37, 37) for _ in range(4))
        self.embedding = nn.Embedding(5, 37, sparse=is_sparse)

    def forward(self, values):
        values = values + self.embedding(torch.randint(5, values.shape[:1]))
        for index in (2, 0, 3, 1):
            values = self.layers[index](values).tanh()
        return values


def train(steps, directory=None, *, accumulate=1, is_sparse=False, **options):
    """Without a directory, this is plain torch."""
    torch.manual_seed(dist.get_rank())
    network = Network(is_sparse)
    model = DistributedDataParallel(network, bucket_cap_mb=0.01, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0 if is_sparse else 0.9)
    state = ScriptState({"model": network, "optimizer": optimizer}, dist.get_rank(), 3)
    with state.tracking() if directory else contextlib.nullcontext():
        if steps.start:
            state.restore(CheckpointReader(directory / str(steps.start)))
        for step in steps:
            state.begin_step()
            is_due = (step + 1) % accumulate == 0
            with contextlib.nullcontext() if is_due else model.no_sync():
                model(torch.randn(4, 37)).square().sum().backward()
            if is_due:
                optimizer.step()
                optimizer.zero_grad()
        if directory:
            save(state, directory / str(steps.stop))
    return network.state_dict()


class Samples(list):
    def state_dict(self):
        return {"next": torch.tensor(self)}

    def load_state_dict(self, state):
        self[:] = state["next"].tolist()


def check_resizing(directory):
    """A position that all ranks share fits any number of workers, and a rank's own does not."""
    rank = dist.get_rank()
    save(ScriptState({"shared": Samples([7]), "own": Samples([rank])}, rank, 3), directory)
    ScriptState({"shared": (shared := Samples())}, 1, 2).restore(CheckpointReader(directory))
    assert shared == [7]
    with pytest.raises(ValueError, match="positions of 3 worker"):
        ScriptState({"own": Samples()}, 1, 2).restore(CheckpointReader(directory))


def check_resizing_mid_accumulation(directory):
    """Each rank's gradients count, and a generator that all ranks share goes on where it was."""
    rank, model = dist.get_rank(), nn.Linear(1, 1, bias=False)
    objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    model.weight.grad = torch.tensor([[(1.0, 2.0, 6.0)[rank]]])
    torch.manual_seed(5)
    random.seed(rank)
    save(ScriptState(objects, rank, 3), directory)
    next_draw, python_state = torch.rand(3), random.getstate()
    ScriptState(objects, 1, 2).restore(CheckpointReader(directory), resizable=True)
    assert model.weight.grad.item() == 3
    assert torch.equal(torch.rand(3), next_draw)
    assert random.getstate() == python_state
    with pytest.raises(ValueError, match="Resume with 3"):
        ScriptState(objects, 1, 2).restore(CheckpointReader(directory), resizable=False)


def check_sharing():
    """Replicated weights are saved once, evenly, and ranks that differ in them are noticed."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(6)))
    optimizer = torch.optim.Adam(model.parameters())
    state = ScriptState({"model": model, "optimizer": optimizer}, dist.get_rank(), 3)
    with state.tracking():
        assert sum(path[0] == "model" for path in state.capture()) == 2
    agreed = state.fingerprint()
    state.require_equal_ranks(agreed)
    optimizer.state[model[0].weight]["step"] = 1
    assert state.fingerprint() != agreed
    with pytest.raises(ValueError, match="differ") if dist.get_rank() else contextlib.nullcontext():
        state.require_equal_ranks(state.fingerprint() if dist.get_rank() else agreed)


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=3)
    cases = {
        "default": {},
        "bucket views": {"gradient_as_bucket_view": True},
        "static graph": {"static_graph": True},
        "unused parameters": {"find_unused_parameters": True},
        "sparse": {"is_sparse": True},
        "accumulation": {"accumulate": 2},
    }
    for name, options in cases.items():
        plain = train(range(STEPS), **options)
        for steps in (range(1), range(1, 3), range(3, 6), range(6, STEPS)):
            resumed = train(steps, folder / name, **options)
        assert all(torch.equal(resumed[key], plain[key]) for key in plain), name
    check_resizing(folder / "resized")
    check_resizing_mid_accumulation(folder / "accumulating")
    check_sharing()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 3, start_method="fork")
