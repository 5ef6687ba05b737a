"""A `Loop` script whose model is replicated, by DDP or by HSDP, for the tests of restores."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from monarch_slurm import Loop

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--width", type=int, default=256)
parser.add_argument("--layers", type=int, default=8)
parser.add_argument("--shards", type=int, default=1, help="more than 1 means HSDP")
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(args.width, args.width) for _ in range(args.layers)))
if args.shards > 1:
    shape = (dist.get_world_size() // args.shards, args.shards)
    fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")))
else:
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())

loop = Loop(model=model, optimizer=optimizer)
for _ in loop.steps(args.steps):
    loss = model(torch.randn(2, args.width)).sub(1).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loop.log(loss=loss)
dist.destroy_process_group()
