"""The DDP script again, with its checkpoints and its curves left to `Loop`."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn

from monarch_slurm import Loop

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)

torch.manual_seed(dist.get_rank())  # checkpoints keep each rank's random state
network = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

loop = Loop(model=model, optimizer=optimizer, schedule=schedule)
for _ in loop.steps(args.steps):
    inputs = torch.randn(64, 2, device=device)
    loss = nn.functional.mse_loss(model(inputs), inputs.prod(1, keepdim=True).sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    loop.log(loss=loss, learning_rate=schedule.get_last_lr()[0])

if dist.get_rank() == 0:
    print(f"trained for {args.steps} steps")
dist.destroy_process_group()
