"""Seeds that follow from a run's seed and a place in it."""

import hashlib
import random

import numpy
import torch


def seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8], "little")


def seed_randomness(*parts: object) -> None:
    """Python's, NumPy's and torch's global generators."""
    seed = seed_of(*parts)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
