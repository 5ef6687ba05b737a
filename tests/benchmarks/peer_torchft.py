"""One replica under torchft: `peer_torchft DIR REPLICA LIGHTHOUSE STEPS_FILE`.

Its DDP wrapper crashes on a peer's death, so the gradients go through the manager, in one tensor.
"""

import os
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft

from monarch_slurm.train.schedule import learning_rate
from tests.benchmarks.peer_training import prepare
from tests.support.reference import mean_loss, plain_adamw


def main(directory, replica, lighthouse, steps_file):
    recipe, samples, _, model = prepare(directory)
    optimizer = plain_adamw(model, recipe.optimizer, fused=True)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def load(state):
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=2)),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica{replica}",
        hostname="localhost",
    )
    half = recipe.train.global_batch // 2
    while True:
        manager.start_quorum()
        optimizer.zero_grad()
        first = (2 * manager.current_step() + int(replica)) * half
        mean_loss(model, samples.training(range(first, first + half)).tokens).backward()
        gradients = [weight.grad for weight in model.parameters()]
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        manager.allreduce(flat).wait()
        if manager.should_commit():
            parts = flat.split([gradient.numel() for gradient in gradients])
            torch._foreach_copy_([gradient.view(-1) for gradient in gradients], parts)
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.optimizer.max_grad_norm)
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(recipe.optimizer, manager.current_step())
            optimizer.step()
            with open(steps_file, "a") as log:
                print(os.getpid(), time.time(), 1, file=log)


if __name__ == "__main__":
    main(*sys.argv[1:])
