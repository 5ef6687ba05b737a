"""A task trains as it would in a plain torch loop."""

import copy
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from monarch_slurm import InputError, Task, load_recipe
from monarch_slurm.checkpoint import storage
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.staging import Stager
from monarch_slurm.parallel.mesh import init_mesh
from monarch_slurm.recipe import Recipe
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.rundir import RunDir
from monarch_slurm.train.step import build_engine
from monarch_slurm.train.task_optimizer import NEVER_UPDATED
from tests.support.runs import REPOSITORY
from tests.train import experts

pytestmark = pytest.mark.slow


@pytest.fixture
def engine_for(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    groups = init_mesh(
        dist.HashStore(), ParallelDims(1, 1), 0, torch.device("cpu"), timedelta(hours=1)
    )

    def build(task, *settings):
        usual = ["optimizer.schedule_steps=12", "train.global_batch=3"]
        task.recipe = load_recipe(Recipe(), [*usual, *settings])
        engine = build_engine(task.recipe, task, groups)
        engine.initialize()
        return engine

    yield build
    dist.destroy_process_group()


def train(engine, steps):
    for step in steps:
        engine.step(step, engine.read(step))
    return dict(engine.model.named_parameters())


def saved(engine, folder, leave_out=None):
    (rundir := RunDir(folder)).create()
    checkpoint = Checkpoint.at(rundir, 1, 1)
    stage = Stager({p: t for p, t in engine.state.tensors().items() if p[-2:] != leave_out})
    stage.copy_to(copies := stage.views_of(stage.own_buffer()), None)
    shard = storage.write_shard(stage.chunks, copies, checkpoint.partial, 0)
    storage.write_metadata(checkpoint, [shard], Position())
    return checkpoint.partial


def experts_with(own):
    (task := experts.Experts()).own = own
    return task


@pytest.mark.parametrize("own", ["none", "sgd", "adam"])
def test_unused_parameters_of_a_bf16_model_match_fp32_through_a_resume(engine_for, tmp_path, own):
    settings = [*experts.SETTINGS, f"task.own={own}"]
    first, second = (engine_for(experts_with(own), *settings) for _ in range(2))
    train(first, [1])  # before the rare parameters' first gradient
    second.state.load(saved(first, tmp_path))
    straight, resumed = (train(engine, range(2, 13)) for engine in (first, second))
    torch.testing.assert_close(straight, experts.train_plainly(first.recipe)[0])
    torch.testing.assert_close(resumed, straight, atol=0, rtol=0)


def test_they_match_at_every_layout(tmp_path):
    command = [sys.executable, "-m", "tests.train.experts", tmp_path]
    subprocess.run(command, cwd=REPOSITORY, check=True, timeout=900)
    assert {path.stem for path in tmp_path.glob("*.passed")} == experts.CASES.keys()


def test_a_checkpoint_from_before_the_flags_keeps_its_optimizer_state(engine_for, tmp_path):
    first, second = (engine_for(experts_with("adam"), *experts.SETTINGS) for _ in range(2))
    train(first, range(1, 7))
    second.state.load(saved(first, tmp_path, leave_out=NEVER_UPDATED))
    torch.testing.assert_close(*(train(each, range(7, 13)) for each in (first, second)))


def test_a_parameter_that_is_unfrozen_later_is_refused(engine_for):
    engine = engine_for(experts_with("none"), *experts.SETTINGS)
    engine.model.layers[0].frozen.requires_grad_(True)
    with pytest.raises(InputError, match=r"layers\.0\.frozen\.weight was frozen"):
        train(engine, [1])


class HalfPrecision(Task):
    """Each update is far smaller than the gap between 16-bit numbers next to 1."""

    def __init__(self, dtype):
        self.dtype = dtype

    def model(self):
        nn.init.ones_((layer := nn.Linear(4, 4, bias=False, dtype=self.dtype)).weight)
        return layer

    def dataset(self):
        return torch.ones(20, 4, dtype=self.dtype)

    def loss(self, model, batch):
        return model(batch).float().square().mean()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_takes_16_bit_inputs_and_keeps_small_updates(engine_for, dtype):
    flat = ["optimizer.warmup_steps=0", "optimizer.final_lr_fraction=1", "optimizer.lr=1e-5"]
    engine = engine_for(task := HalfPrecision(dtype), *flat)
    plain = task.model().float()
    optimizer = torch.optim.AdamW(plain.parameters(), 1e-5, (0.9, 0.95), weight_decay=0.1)
    for _ in range(3):
        with torch.autocast("cpu", torch.bfloat16):
            task.loss(plain, task.dataset()[:3]).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(train(engine, (1, 2, 3))["weight"], plain.weight, atol=1e-6, rtol=0)
    assert {tensor.dtype for tensor in engine.state.optimizer.state().values()} == {torch.float32}


class Normed(Task):
    def __init__(self, make_optimizer=lambda *_: None):
        self.make_optimizer = make_optimizer

    def model(self):
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        spectral.parametrizations.weight.original.data.normal_()  # so that its vectors must move
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), spectral)

    def dataset(self):
        return torch.randn(20, 4, generator=torch.Generator().manual_seed(0))

    def loss(self, model, batch):
        return (model(batch) - batch).square().mean()

    def optimizer(self, model):
        return self.make_optimizer([*model.parameters()], self.recipe.optimizer)


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_recomputation_updates_buffers_once_and_gives_the_same_gradients(engine_for, mode):
    engine = engine_for(Normed(), f"train.activation_checkpointing={mode}", "train.global_batch=5")
    plain = copy.deepcopy(engine_for(Normed()).model)
    engine.task.loss(plain, engine.loader.training(range(5))).backward()
    figures = engine.step(1, engine.read(1)).metrics
    norm = nn.utils.get_total_norm([weight.grad for weight in plain.parameters()])
    torch.testing.assert_close(figures["grad_norm"], norm)
    torch.testing.assert_close(dict(engine.model.named_buffers()), dict(plain.named_buffers()))
    assert engine.model[1].num_batches_tracked == 1


def adamw(weights, lr=0.02, second_lr=None, weight_decay=0.01, **more):
    groups = [{"params": weights[:2]}, {"params": weights[2:], "weight_decay": 0}]
    groups[1]["lr"] = second_lr or lr
    return torch.optim.AdamW(groups, lr=lr, weight_decay=weight_decay, **more)


@pytest.mark.parametrize(
    ("make", "settings", "expected"),
    [
        (lambda w, _: adamw(w), "", {}),
        (lambda w, _: adamw(w, 0.02), "optimizer.lr=0.02", {"lr": 0.02}),
        (
            lambda w, c: adamw(w, weight_decay=c.weight_decay, betas=(0.9, c.beta2), eps=c.eps),
            "optimizer.weight_decay=0.5 optimizer.beta2=0.5 optimizer.eps=0.01",
            {"weight_decay": 0.5, "betas": (0.9, 0.5), "eps": 0.01},
        ),
        (
            lambda w, config: adamw(w, 2 * config.lr, config.lr / 2),
            "optimizer.lr=0.1",
            {"lr": 0.2, "second_lr": 0.05},
        ),
    ],
)
def test_optimizer_keys_reach_a_tasks_own_optimizer(engine_for, make, settings, expected):
    flat = ["optimizer.warmup_steps=0", "optimizer.final_lr_fraction=1"]
    engine = engine_for(Normed(make), *flat, "optimizer.max_grad_norm=null", *settings.split())
    plain = copy.deepcopy(engine.model)
    optimizer = adamw([*plain.parameters()], **expected)
    for step in (1, 2, 3):
        engine.task.loss(plain, engine.loader.training(range(3 * step - 3, 3 * step))).backward()
        optimizer.step()
        optimizer.zero_grad()
    ours = train(engine, (1, 2, 3))
    # A bias before batch norm has only rounding errors as its gradient, and Adam magnifies those.
    for name, weight in plain.named_parameters():
        assert name == "0.bias" or torch.allclose(ours[name], weight, atol=1e-5), name


@pytest.mark.parametrize(
    ("make", "setting", "message"),
    [
        (lambda w, _: torch.optim.SGD(w), "optimizer.beta1=0.5", "SGD has no such number"),
        (lambda w, _: adamw(w, 0.1, 0.2), "optimizer.lr=0.1", "gives its AdamW 0.1, 0.2"),
        # The task may have scaled the rate elsewhere. The key's value is also its default.
        (lambda w, _: adamw(w, 8 * 3e-4), "optimizer.lr=3e-4", "gives its AdamW 0.0024"),
    ],
)
def test_optimizer_keys_that_cannot_apply_are_refused(engine_for, make, setting, message):
    with pytest.raises(InputError, match=message):
        engine_for(Normed(make), setting)


def test_an_optimizer_key_wins_over_the_checkpoints_value(engine_for, tmp_path):
    task = Normed(lambda weights, config: adamw(weights, weight_decay=config.weight_decay))
    train(first := engine_for(task), [1])
    second = engine_for(task, "optimizer.weight_decay=0.5")
    second.state.load(saved(first, tmp_path))
    assert second.state.optimizer.state()["param_group 0", "weight_decay"] == 0.5
