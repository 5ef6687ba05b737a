"""The baseline of `throughput`: an ordinary FSDP2 loop for torchrun, on a run's stored recipe."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from monarch_slurm.train.llama import Llama
from tests.support.reference import plain_adamw, plain_step, read_run

WARM_UP_STEPS = 20


def set_up(directory):
    recipe, samples = read_run(directory)
    on_gpu = recipe.cluster.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(recipe.cluster.threads_per_proc)
    mesh = init_device_mesh(device.type, (int(os.environ["WORLD_SIZE"]),))
    model = Llama(recipe.model)
    model.initialize(recipe.run.seed)
    bf16 = recipe.train.precision == "bf16" or (on_gpu and recipe.train.precision == "auto")
    precision = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    optimizer = plain_adamw(model, recipe.optimizer, fused=True)
    return recipe, samples, device, mesh, model, optimizer


def main(directory):
    recipe, samples, device, mesh, model, optimizer = set_up(directory)
    batch, steps = recipe.train.global_batch, recipe.train.steps
    # Read ahead of the clock, so that the baseline pays nothing for its data.
    data = (
        torch.from_numpy(samples.training(range(batch * steps)).tokens)
        .view(steps, batch, -1)
        .to(device)
    )
    for step, tokens in enumerate(data.chunk(mesh.size(), dim=1)[dist.get_rank()], start=1):
        loss, _ = plain_step(model, optimizer, recipe.optimizer, step, tokens)
        if step == WARM_UP_STEPS:
            began = time.perf_counter()
    rate = (steps - WARM_UP_STEPS) / (time.perf_counter() - began)
    total = torch.tensor(loss, device=device)
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(json.dumps([rate, total.item() / mesh.size()]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
