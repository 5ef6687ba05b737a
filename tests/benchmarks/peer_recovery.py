"""The peers of `recovery`: one FSDP2 loop with checkpoints, under torchrun or under Monarch."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

WORKERS, SAVE_EVERY = 4, 50


def train(directory, folder):
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    from tests.benchmarks.peer_training import set_up
    from tests.support.reference import plain_step

    recipe, samples, _, _, model, optimizer = set_up(directory)
    rank, step, batch = dist.get_rank(), 0, recipe.train.global_batch
    if saved := sorted(Path(folder).glob("*/.metadata")):
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=saved[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        step = int(saved[-1].parent.name)
    while step := step + 1:
        tokens = samples.training(range(step * batch, (step + 1) * batch)[rank::WORKERS]).tokens
        plain_step(model, optimizer, recipe.optimizer, step, tokens)
        if rank == WORKERS - 1:
            with Path(folder, "steps").open("a") as log:
                print(os.getpid(), time.time(), file=log)
        if step % SAVE_EVERY == 0:
            state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=f"{folder}/{step:08d}")


def under_monarch(directory, folder):
    import monarch.actor
    from monarch.spmd import setup_torch_elastic_env

    class Worker(monarch.actor.Actor):
        @monarch.actor.endpoint
        def pid(self):
            return os.getpid()

        @monarch.actor.endpoint
        def run(self):
            train(directory, folder)

    monarch.actor.unhandled_fault_hook = lambda failure: None
    while True:
        procs = monarch.actor.this_host().spawn_procs({"gpus": WORKERS})
        setup_torch_elastic_env(procs)
        workers = procs.spawn("worker", Worker)
        pids = list(workers.pid.call().get().values())
        with contextlib.suppress(Exception):
            for reply in workers.run.stream():
                reply.get()
        for pid in pids:  # far quicker than its own stop()
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    (under_monarch if sys.argv[1] == "monarch" else train)(*sys.argv[2:])
