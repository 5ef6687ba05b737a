"""An FSDP2 script for `script_recovery`. It knows nothing of us, unless it is given --loop.

It trains a transformer on random tokens, and keeps its checkpoints with torch's own DCP.
"""

import argparse
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS, VOCABULARY, LENGTH = 1_000_000, 256, 64

parser = argparse.ArgumentParser()
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--dim", type=int, default=128)
parser.add_argument("--layers", type=int, default=4)
parser.add_argument("--save-every", type=int, default=50)
parser.add_argument("--loop", action="store_true", help="let `Loop` save and restore the state")
args = parser.parse_args()

dist.init_process_group("gloo")
rank, workers = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
blocks = [
    nn.TransformerEncoderLayer(args.dim, 4, 4 * args.dim, dropout=0, batch_first=True)
    for _ in range(args.layers)
]
model = nn.Sequential(nn.Embedding(VOCABULARY, args.dim), *blocks, nn.Linear(args.dim, VOCABULARY))
mesh = init_device_mesh("cpu", (workers,))
for module in (*blocks, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def steps_with_checkpoints():
    first = 0
    if saved := sorted(args.output.glob("step-*/.metadata")):
        dcp.load(loaded := state(), checkpoint_id=saved[-1].parent)
        weights, moments = loaded.values()
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        first = int(saved[-1].parent.name.removeprefix("step-"))
    for step in range(first, STEPS):
        yield step
        if (step + 1) % args.save_every == 0:
            dcp.save(state(), checkpoint_id=args.output / f"step-{step + 1:08d}")


if args.loop:
    from monarch_slurm import Loop

    steps = Loop(model=model, optimizer=optimizer).steps(STEPS)
else:
    steps = steps_with_checkpoints()
for step in steps:
    generator = torch.Generator().manual_seed(step * workers + rank)
    tokens = torch.randint(VOCABULARY, (1, LENGTH), generator=generator)
    nn.functional.cross_entropy(model(tokens)[0], tokens[0]).backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == workers - 1:
        with (args.output / "steps").open("a") as log:
            print(os.getpid(), step, time.time(), file=log)
