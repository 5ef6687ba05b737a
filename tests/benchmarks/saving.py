"""How long a save holds training up at 100M parameters, against a synchronous `dcp.save`.

python -m tests.benchmarks.saving [--rounds N] [--dir FOLDER]
"""

import argparse
import shutil
import statistics
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from monarch_slurm import load_recipe
from monarch_slurm.actor import Actor, current_rank, endpoint, this_host
from monarch_slurm.actor.network import serve_store
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.saver import Saver
from monarch_slurm.checkpoint.staging import Stager
from monarch_slurm.launch.preflight import check_launch
from monarch_slurm.models.causal_lm import CausalLMTask
from monarch_slurm.parallel.mesh import init_mesh
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.train.step import build_engine
from tests.support.runs import TINY

MODEL = [
    "model.dim=1024",
    "model.layers=8",
    "model.heads=16",
    "model.kv_heads=16",
    "train.global_batch=2",
]
WORKERS = 2


class Rank(Actor):
    def __init__(self, stored, port):
        rank, device = current_rank().rank, torch.device("cpu")
        torch.set_num_threads(1)
        store = dist.TCPStore("127.0.0.1", port)
        groups = init_mesh(store, ParallelDims(1, WORKERS), rank, device, timedelta(minutes=5))
        self.engine = build_engine(stored.recipe, CausalLMTask.of(stored, device), groups)
        self.engine.initialize()
        self.saver = Saver(Stager(self.engine.state.tensors()), rank, device)
        self.engine.grad_sync.before_vote = self.saver.wait_for_copy
        self.engine.step(1, self.engine.read(1))

    @endpoint
    def parameters(self):
        return sum(parameter.numel() for parameter in self.engine.model.parameters())

    @endpoint
    def synchronous(self, folder):
        state = {".".join(path): tensor for path, tensor in self.engine.state.tensors().items()}
        dist.barrier()
        began = time.perf_counter()
        dcp.save(state, checkpoint_id=folder)
        return time.perf_counter() - began

    @endpoint
    def staged(self, folder):
        """The worst case: the optimizer is ready at once, and waits for the whole copy."""
        dist.barrier()
        began = time.perf_counter()
        writing = self.saver.save(folder, Position(), b"", {})
        self.saver.wait_for_copy()
        blocked = time.perf_counter() - began
        writing.result()
        return blocked

    @endpoint
    def steps(self, folder):
        """The time of four steps, with or without a save that starts just before them."""
        dist.barrier()
        began = time.perf_counter()
        writing = self.saver.save(folder, Position(), b"", {}) if folder else None
        for _ in range(4):
            self.engine.step(1, self.engine.read(1))
        if writing:
            writing.result()
        return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dir", default=".", help="a folder on the file system to measure")
    arguments = parser.parse_args()
    run = tempfile.TemporaryDirectory()
    (launch := check_launch(load_recipe(TINY, [*MODEL, f"run.dir={run.name}"]), 1)).claim()
    store, procs = serve_store("127.0.0.1"), this_host().spawn_procs({"gpus": WORKERS})
    ranks = procs.spawn("rank", Rank, launch.stored, store.port)
    print(f"{ranks.parameters.call().get().get(0) / 1e6:.0f}M parameters on {WORKERS} workers")

    def slowest(method, saving=True):
        folder = Path(tempfile.mkdtemp(dir=arguments.dir)).resolve()
        try:
            return max(method.call(folder if saving else None).get().values())
        finally:
            shutil.rmtree(folder)

    rounds = [
        (
            slowest(ranks.synchronous),
            slowest(ranks.staged),
            slowest(ranks.steps) - slowest(ranks.steps, saving=False),
        )
        for _ in range(arguments.rounds)
    ]
    synchronous, blocked, lost = map(statistics.median, zip(*rounds, strict=True))
    print(f"dcp.save blocks for {synchronous:.3f} s")
    print(f"we block for {blocked:.3f} s: {blocked / synchronous:.3f} (target: at most 0.25)")
    print(f"with the writing, training loses {lost:.3f} s: {lost / synchronous:.3f}")


if __name__ == "__main__":
    main()
