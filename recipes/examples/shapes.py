"""A task that is no language model: a convolutional net learns to tell shapes apart."""

import torch
from torch import nn
from torch.nn import functional

from monarch_slurm import Task

SIDE = 16


class Drawings:
    """Noisy pictures of a disc, a square, a ring or a cross."""

    def __len__(self):
        return 4000

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        x, y, radius = 3 * torch.rand(3, generator=generator) + torch.tensor([6, 6, 3])
        dx, dy = (torch.arange(SIDE) - x).abs()[None], (torch.arange(SIDE) - y).abs()[:, None]
        disc, square = torch.hypot(dx, dy) < radius, torch.maximum(dx, dy) < radius
        shapes = [disc, square, disc & (torch.hypot(dx, dy) > radius - 2), square & (dx * dy < 2)]
        # The global generators are seeded for each sample, so this noise is new in each epoch,
        # and the same after a restart.
        return shapes[index % 4][None] + 0.5 * torch.randn(1, SIDE, SIDE), index % 4


class Net(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(inputs, width, 3, stride=2, padding=1, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(),
            )
            for inputs in (1, width, width)
        )
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(4 * width, 4))

    def forward(self, x):
        for stage in self.stages:
            x = stage(x)
        return self.head(x)


class Shapes(Task):
    width = 32  # options: the recipe sets them as task.width and task.dropout
    dropout = 0.1

    def model(self):
        return Net(self.width, self.dropout)

    def dataset(self):
        return Drawings()

    def loss(self, model, batch):
        pictures, labels = batch
        logits = model(pictures)
        return {
            "loss": functional.cross_entropy(logits, labels),
            "accuracy": (logits.argmax(1) == labels).float().mean(),
        }
