"""An ordinary DDP script, which knows nothing of monarch-slurm and also runs under torchrun."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--checkpoint", type=Path, required=True)
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
rank, workers = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
network = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.AdamW(network.parameters(), lr=0.02)
first_step = 0
if args.checkpoint.exists():
    saved = torch.load(args.checkpoint, map_location=device)
    network.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step = saved["step"]
# This option also keeps the order of DDP's sums fixed, which makes a resumed run exact.
model = nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)
print(f"starting at step {first_step}")

for step in range(first_step + 1, args.steps + 1):
    batch = torch.randn(64, 2, generator=torch.Generator().manual_seed(step * workers + rank))
    inputs = batch.to(device)
    loss = nn.functional.mse_loss(model(inputs), inputs.prod(1, keepdim=True).sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0 and (step % 50 == 0 or step == args.steps):
        state = {"model": network.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        torch.save(state, args.checkpoint.with_suffix(".new"))
        args.checkpoint.with_suffix(".new").replace(args.checkpoint)
        print(f"step {step}: loss {loss.item():.4f}")

dist.destroy_process_group()
