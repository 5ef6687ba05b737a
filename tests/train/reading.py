"""A task whose reading uses every global generator, and can be made to fail at one sample."""

import os
import random
import signal
import time
from pathlib import Path

import numpy
import torch
from torch import nn

from monarch_slurm import Task


class Noisy:
    """Reads its samples by seeking in one open file, and augments them."""

    def __init__(self, task):
        self.task = task
        self.file = Path(__file__).open("rb", buffering=0)  # noqa: SIM115

    def __len__(self):
        return 40

    def __getitem__(self, index):
        task = self.task
        if index == task.faulty and not (task.once and Path(task.once).exists()):
            if task.once:
                Path(task.once).touch()
            FAULTS[task.fault](task)
        self.file.seek(8 * index)
        time.sleep(task.seconds)
        values = torch.tensor([*self.file.read(8)]) / 128
        return values + torch.randn(8) + random.random() + float(numpy.random.rand())


class UnpicklableError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_unpicklable(task):
    raise UnpicklableError("this", "that")


def hang(task):
    time.sleep(1000)


FAULTS = {
    "raise": lambda task: {}["label"],
    "unpicklable": raise_unpicklable,
    "kill": lambda task: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda task: os._exit(3),
    "hang": hang,
    "state": lambda task: int(task.steps_done),
}


class Reading(Task):
    faulty = -1
    """The index in the dataset at which `fault` strikes."""
    fault = "raise"
    once = ""
    """A file to create at the fault. The fault does not strike if it exists."""
    seconds = 0.0

    def model(self):
        layers = [nn.Linear(8, 12), nn.Dropout(), nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 8)]
        return nn.Sequential(*layers)

    def dataset(self):
        return Noisy(self)

    def collate(self, samples):
        mixed = torch.stack(samples)[torch.randperm(len(samples))]
        return {"inputs": mixed * random.random(), "reader": os.getpid()}

    def loss(self, model, batch):
        return (model(batch["inputs"]) - batch["inputs"] * random.random()).square().mean()

    def state(self, model):
        self.steps_done = torch.zeros(())
        return {"steps_done": self.steps_done}

    def after_step(self, model, step):
        self.steps_done += 1 + torch.rand(())
