"""The state of a process's global random number generators: Python's, NumPy's and torch's."""

import random
from typing import Any

import numpy
import torch

RandomState = tuple[Any, ...]


def get_random_state() -> RandomState:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), numpy.random.get_state(), torch.get_rng_state(), on_gpu


def set_random_state(state: RandomState) -> None:
    python, of_numpy, on_cpu, on_gpu = state
    random.setstate(python)
    numpy.random.set_state(of_numpy)
    torch.set_rng_state(on_cpu)
    if on_gpu is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(on_gpu)
