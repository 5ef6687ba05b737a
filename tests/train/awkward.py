"""A task with all that a model may have and the example has not."""

from dataclasses import dataclass

import torch
from torch import nn

from monarch_slurm import Task


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)
        self.gain = nn.Parameter(torch.ones(()))
        self.sometimes = nn.Parameter(torch.zeros(6))

    def forward(self, x, is_rare):
        x = x + self.gain * self.linear(x).tanh()
        return x + is_rare[:, None] * self.sometimes if is_rare.any() else x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.layers[2].linear.weight = self.layers[0].linear.weight
        self.frozen = nn.Linear(6, 1).requires_grad_(False)
        self.register_buffer("passes", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        self.passes = self.passes + self.training
        is_rare = x[:, 0] > 1
        for layer in self.layers:
            x = layer(x, is_rare)
        return self.frozen(x)[:, 0]


class Awkward(Task):
    size = 50
    momentum: float | None = None

    def model(self):
        return Net()

    def dataset(self):
        inputs = torch.randn(self.size, 6, generator=torch.Generator().manual_seed(1))
        return [{"x": x, "y": x.sum(), "weight": x[1].abs()} for x in inputs]

    def loss(self, model, batch):
        errors, weights = (model(batch["x"]) - batch["y"]).square(), batch["weight"]
        loss = errors @ weights / weights.sum()
        return {"loss": loss, "weight": weights.sum(), "worst": errors.max()}

    def optimizer(self, model):
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        rate = self.recipe.optimizer.lr
        return torch.optim.NAdam(trained, lr=rate, betas=(self.momentum, 0.9), foreach=True)

    def state(self, model):
        self.average = torch.zeros_like(model.layers[1].linear.weight)
        self.updates = torch.zeros(())
        return {"average": self.average, "updates": self.updates}

    def after_step(self, model, step):
        self.average.lerp_(model.layers[1].linear.weight, 0.1)
        self.updates += 1


class Counting(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["lr"] /= group["count"]
        super().step()


class OnMeta(Awkward):
    def model(self):
        with torch.device("meta"):
            block = nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True))
            block.register_buffer("scale", torch.ones(6), persistent=False)
            return block

    def initialize(self, model):
        model[0].reset_parameters()
        model.scale.fill_(3)

    def loss(self, model, batch):
        labels = (batch["y"] > 0).long().where(batch["weight"] > 0.7, -100)
        loss = nn.functional.cross_entropy(model(batch["x"]) * model.scale, labels)
        return {"loss": loss, "weight": (labels >= 0).sum()}

    def optimizer(self, model):
        return Counting(model.parameters(), lr=self.recipe.optimizer.lr)

    def state(self, model):
        return {}

    def after_step(self, model, step):
        pass


class NoLoss(Task):
    model, dataset = Awkward.model, Awkward.dataset


@dataclass
class Derived(Awkward):
    width: int

    def __post_init__(self):
        self.hidden = 2 * self.width
