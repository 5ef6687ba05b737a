"""Gives Muon the same gradients at several layouts, and compares it with its unsharded self.

    python -m tests.train.muon_layouts FOLDER

leaves a file in FOLDER for each layout that passed.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from monarch_slurm import compat
from monarch_slurm.checkpoint.staging import local_shard
from monarch_slurm.parallel import whole_matrices
from monarch_slurm.parallel.mesh import WorkerMesh, init_mesh
from monarch_slurm.parallel.parallelize import parallelize
from monarch_slurm.recipe import OptimizerSection, Recipe
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.train import muon

CPU = torch.device("cpu")
ALONE = WorkerMesh(ParallelDims(1, 1), 0, CPU, None)
LAYOUTS = [(4, 1, 1), (1, 4, 1), (1, 3, 1), (2, 2, 1), (1, 2, 2), (2, 1, 2)]
MATRICES = 2 * (4 + 2 * 3)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (
            nn.Parameter(torch.randn(3, 10, 7)),
            nn.Parameter(torch.randn(3, 7, 10)),
        )
        self.up_bias = nn.Parameter(torch.randn(3, 10))


class Block(nn.Module):
    """Few sizes divide evenly, and some ranks get no row of `router` and no expert."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 10), nn.Linear(10, 7)
        self.square, self.router = nn.Linear(7, 7), nn.Linear(7, 2)
        self.experts = Experts()

    def forward(self):
        pass


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(11, 7)
        self.layers = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(7, 11)

    def forward(self):
        pass


class SplitEachExpert(ParallelStyle):
    def _apply(self, module, mesh):
        for name, dimension in (("up", 1), ("down", 2)):
            split = distribute_tensor(getattr(module, name), mesh, [Shard(dimension)])
            setattr(module, name, nn.Parameter(split))
        return module


def own_part(whole, like):
    local, offsets = local_shard(like)
    places = zip(offsets, local.shape, strict=True)
    return whole[tuple(slice(at, at + size) for at, size in places)]


def give_gradients(model, step):
    generator = torch.Generator().manual_seed(step)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
        whole = torch.randn(weight.shape, generator=generator)
        compat.local_tensor(weight.grad).copy_(own_part(whole, weight))


def trained(mesh, dtype, steps):
    model = Net()
    plan = {"layers.*.up": ColwiseParallel(), "layers.*.down": RowwiseParallel()}
    plan["layers.0.experts"] = SplitEachExpert()
    parallelize(model, list(model.layers), plan, Recipe(), mesh, None)
    optimizer = muon.Muon(model, model.layers, OptimizerSection(), mesh, dtype)
    for step in range(steps):
        give_gradients(model, step)
        unused = {"layers.1.up.weight": torch.tensor(float(step == 1))}
        optimizer.step(0.1, torch.tensor(2.0), unused)
    return dict(model.named_parameters()) | optimizer.state()


def check_layout(mesh):
    for dtype, elements in ((torch.bfloat16, 2**26), (torch.float32, 100)):
        with mock.patch.object(whole_matrices, "ROUND_ELEMENTS", elements):
            sharded = trained(mesh, dtype, 3)
        for name, whole in trained(ALONE, dtype, 3).items():
            ours, expected = local_shard(sharded[name])[0], own_part(whole, sharded[name])
            # In bf16 the least difference would grow to 1e-3, so this shows that there is none.
            torch.testing.assert_close(ours, expected, atol=1e-6, rtol=0, msg=f"{name} differs")

    with (
        mock.patch.object(muon, "orthogonalize", wraps=muon.orthogonalize) as orthogonalize,
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        trained(mesh, torch.float32, 1)
    assert exchange.call_count == 2 * (mesh.layout.per_replica > 1)
    assert all_reduce.call_count == (mesh.layout.replicate > 1)
    own = torch.tensor(sum(len(call.args[0]) for call in orthogonalize.call_args_list))
    dist.all_reduce(total := own.clone())
    assert total == MATRICES and 0 < own <= 2 * MATRICES / mesh.layout.workers


def serve(rank, folder):
    for sizes in LAYOUTS:
        layout, name = ParallelDims(*sizes), "x".join(map(str, sizes))
        if rank < layout.workers:
            store = dist.FileStore(str(folder / name), layout.workers)
            check_layout(init_mesh(store, layout, rank, CPU, timedelta(minutes=10)))
            dist.barrier()
            dist.destroy_process_group()
            compat.clear_sharding_caches()
            (folder / f"{name}.passed").touch()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    compat.import_compiler()
    torch.multiprocessing.start_processes(serve, (Path(sys.argv[1]),), 4, start_method="fork")
