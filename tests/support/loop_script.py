"""A `Loop` script for the tests of recovery. It splits each global batch among its workers."""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from monarch_slurm import Loop

GLOBAL_BATCH = 24

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, required=True)
parser.add_argument("--output", required=True, help="where rank 0 writes the final weights")
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--resizable", action="store_true", help="also leaves out the dropout")
parser.add_argument("--finish-at", type=int, help="end early, with a save of this step")
parser.add_argument("--step-seconds", type=float, default=0)
parser.add_argument("--slow-rank", type=int, help="a rank that is slow until the first restart")
args = parser.parse_args()

dist.init_process_group("gloo")
rank, workers = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
dropout = nn.Dropout(0 if args.resizable else 0.1)
network = nn.Sequential(nn.Linear(2, 33), nn.Tanh(), dropout, nn.Linear(33, 1))
model = fully_shard(network) if args.fsdp else nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9995)
is_slow = rank == args.slow_rank and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"

loop = Loop(model=model, optimizer=optimizer, schedule=schedule)
steps = loop.steps(args.steps, resizable=args.resizable or None)
for step in steps:
    time.sleep(args.step_seconds + 0.1 * is_slow)
    inputs = torch.randn(GLOBAL_BATCH, 2)[rank::workers]
    errors = model(inputs) - inputs.prod(1, keepdim=True).sin()
    loss = errors.square().sum() * workers / GLOBAL_BATCH
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    loop.log(loss=loss)
    if step + 1 == args.finish_at:
        steps.finish()

weights = {k: v.full_tensor() if args.fsdp else v for k, v in network.state_dict().items()}
if rank == 0:
    torch.save(weights, args.output)
dist.destroy_process_group()
