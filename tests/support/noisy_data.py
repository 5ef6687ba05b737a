"""Datasets that draw from every kind of generator, so that a wrong resume changes the weights."""

import random

import numpy
import torch


class Noisy(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size, self.own, self.reads = size, numpy.random.default_rng(1), 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        return noisy_sample(index, self.own)


class NoisyStream(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.size, self.own = size, random.Random(1)

    def __iter__(self):
        waiting = [*range(self.size)]
        while waiting:
            yield noisy_sample(waiting.pop(int(torch.randint(len(waiting), ()))), self.own)


def noisy_sample(index, own):
    noise = random.random() + numpy.random.random() + own.random()
    inputs = torch.tensor([index / 10, noise]) + torch.rand(2) / 10
    return {"inputs": inputs, "labels": inputs.prod(0, keepdim=True).sin()}


def network():
    layers = torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Dropout(0.2), torch.nn.Linear(8, 1)
    return torch.nn.Sequential(*layers)


def weights(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}
