"""A task whose samples choose its parameters, and the plain torch loop that it must agree with.

    python -m tests.train.experts FOLDER

trains it at several layouts on one set of forked processes, and compares each with that loop.
"""

import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from monarch_slurm import Task, compat, load_recipe
from monarch_slurm.parallel.mesh import init_mesh
from monarch_slurm.recipe import Recipe
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.train.dataloader import seed_randomness
from monarch_slurm.train.schedule import learning_rate
from monarch_slurm.train.step import build_engine
from monarch_slurm.train.task import load_task

SETTINGS = [f"run.task={__file__}:Experts", "data.validation_fraction=0", "train.global_batch=3"]
SETTINGS += ["train.steps=12", "optimizer.schedule_steps=12", "optimizer.warmup_steps=2"]
SETTINGS += ["optimizer.lr=0.05", "optimizer.weight_decay=0.3", "train.precision=fp32"]


class Layer(nn.Module):
    """Every sample uses `common`, one in nine uses `rare` and `gain`, and none uses `never`."""

    def __init__(self):
        super().__init__()
        self.common, self.rare, self.never = (nn.Linear(4, 4) for _ in range(3))
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x, is_rare):
        rows = zip(self.common(self.frozen(x)).tanh(), is_rare, strict=True)
        return torch.stack([self.gain * self.rare(row) if rare else row for row, rare in rows])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.never_called = nn.ModuleList([Layer()])

    def forward(self, x, is_rare):
        for layer in self.layers:
            x = layer(x, is_rare)
        return x


class Experts(Task):
    own = "none"

    def model(self):
        return Net().bfloat16()

    def dataset(self):
        inputs = torch.randn(18, 4, generator=torch.Generator().manual_seed(1))
        return [(x, number % 9 == 0) for number, x in enumerate(inputs)]

    def collate(self, samples):
        return torch.stack([x for x, _ in samples]), [is_rare for _, is_rare in samples]

    def loss(self, model, batch):
        return (model(*batch) - batch[0]).square().mean()

    def optimizer(self, model):
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        if self.own == "sgd":  # with dampening, a first update differs from one after zeros
            return torch.optim.SGD(trained, lr=0.05, momentum=0.9, dampening=0.5, weight_decay=0.3)
        if self.own == "adam":
            return torch.optim.Adam(trained, lr=0.05, weight_decay=0.3)
        return None


def train_plainly(recipe):
    """The weights and the losses."""
    task, config, size = load_task(recipe), recipe.optimizer, recipe.train.global_batch
    seed_randomness(recipe.run.seed, "model")
    model, loader, losses, rare_steps = task.model().float(), task.batch_loader(), [], []
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() > 1) == decays], "weight_decay": rate}
        for decays, rate in ((True, config.weight_decay), (False, 0))
    ]
    optimizer = task.optimizer(model) or torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step in range(1, recipe.train.steps + 1):
        loss = task.loss(model, loader.training(range((step - 1) * size, step * size)))
        loss.backward()
        losses.append(loss.item())
        rare_steps += [step] * (model.layers[0].gain.grad is not None)
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(config, step)
        optimizer.step()
        optimizer.zero_grad()
    assert rare_steps[0] > 1 and 1 < len(rare_steps) < 6, rare_steps
    return dict(model.named_parameters()), losses


CASES = {
    "replicas": (ParallelDims(2, 1), "train.micro_batch=1"),
    "shards": (ParallelDims(1, 2), "train.micro_batch=1 train.activation_checkpointing=full"),
    "replicas x shards": (ParallelDims(2, 2), "parallel.zero_stage=2"),
    # One replica and this outer optimizer make DiLoCo the same as plain training.
    "diloco": (
        ParallelDims(1, 2),
        "parallel.strategy=diloco optimizer.outer_lr=1 optimizer.outer_momentum=0",
    ),
}


def trained(recipe, groups):
    engine = build_engine(recipe, load_task(recipe), groups)
    engine.initialize()
    for step in range(1, recipe.train.steps + 1):
        engine.step(step, engine.read(step))
        engine.grad_sync.end_step(step)
    named = engine.model.named_parameters()
    return {name: p.full_tensor() if isinstance(p, DTensor) else p for name, p in named}


def serve(rank, folder):
    for name, (layout, more) in CASES.items():
        if rank >= layout.workers:
            continue
        store = dist.FileStore(str(folder / name), layout.workers)
        groups = init_mesh(store, layout, rank, torch.device("cpu"), timedelta(minutes=10))
        for own in ("none", "sgd"):
            recipe = load_recipe(Recipe(), [*SETTINGS, *more.split(), f"task.own={own}"])
            torch.testing.assert_close(trained(recipe, groups), train_plainly(recipe)[0])
        mixed = trained(load_recipe(recipe, ["train.precision=bf16", "train.steps=1"]), groups)
        narrow = {name for name, weight in mixed.items() if weight.dtype != torch.float32}
        assert narrow == {name for name in mixed if ".frozen." in name}
        dist.barrier()
        dist.destroy_process_group()
        compat.clear_sharding_caches()
        (folder / f"{name}.passed").touch()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    compat.import_compiler()
    load_task(load_recipe(Recipe(), SETTINGS))
    torch.multiprocessing.start_processes(serve, (Path(sys.argv[1]),), 4, start_method="fork")
