"""Two FSDP ranks that each use another parameter.

    python -m tests.support.unused_parameters FOLDER

writes their summed gradients, and those of one plain process, to FOLDER/gradients.json.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from monarch_slurm import compat


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
        self.frozen = nn.Parameter(torch.ones(4), requires_grad=False)

    def forward(self, rank):
        return (self.frozen * (2 * self.second if rank else self.first)).sum()


def gradients(model, whole):
    return {
        name: None if weight.grad is None else whole(weight.grad).tolist()
        for name, weight in model.named_parameters()
    }


def serve(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    sharded, plain = fully_shard(Branches(), mesh=init_device_mesh("cpu", (2,))), Branches()
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
    compat.reduce_unused_parameters(sharded)
    noted = []
    compat.watch_fsdp_gradients(sharded, noted.append)
    sharded(rank).backward()
    assert [*map(id, noted)] == [id(sharded.second if rank else sharded.first)]
    (plain(0) + plain(1)).backward()
    found = [gradients(sharded, lambda part: part.full_tensor()), gradients(plain, torch.clone)]
    if rank == 0:
        (folder / "gradients.json").write_text(json.dumps(found))
    dist.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(serve, (Path(sys.argv[1]),), 2, start_method="fork")
