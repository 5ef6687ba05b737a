"""What a worker does before it has a rank. It touches no GPU, and starts no thread."""

import importlib
from dataclasses import replace

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from monarch_slurm.recipe.schema import ModelSection, OptimizerSection
from monarch_slurm.train import trainer  # noqa: F401 - all that a worker imports
from monarch_slurm.train.adamw import AdamW
from monarch_slurm.train.llama import Llama
from monarch_slurm.train.parallel import shard_model


def warm_up() -> None:
    """torch imports much only on first use. With a GPU build, autograd would open the device."""
    importlib.import_module("torch._dynamo")
    if torch.version.hip or torch.version.cuda:
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    with torch.device("meta"):
        model = Llama(replace(ModelSection(), dim=8, layers=1, heads=2, seq_len=4))
    shard_model(model, DeviceMesh("cpu", [0, 1]), torch.float32)
    optimizer = AdamW(model.to_empty(device="cpu"), OptimizerSection())
    model(torch.zeros(1, 4, dtype=torch.long)).sum().backward()
    optimizer.step(lr=1)
    dist.destroy_process_group()
    torch.set_num_threads(threads)


def probe() -> None:
    """In a fork: threads, autograd and the GPU must all work."""
    torch.set_num_threads(2)
    for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
        weights = torch.ones(256, 256, device=device, requires_grad=True)
        (weights @ weights).sum().backward()
        assert weights.grad is not None and float(weights.grad[0, 0]) == 512
