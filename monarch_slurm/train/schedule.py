"""The learning-rate schedules."""

import math

from monarch_slurm.recipe.schema import OptimizerSection


def learning_rate(config: OptimizerSection, step: int) -> float:
    """The scheduled learning rate of `step`, which counts from 1."""
    assert config.schedule_steps is not None
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    if config.schedule == "constant":
        return config.lr
    length = config.schedule_steps
    decay_start: float = config.warmup_steps
    if config.schedule == "wsd":
        decay_start = max(decay_start, length * (1 - config.decay_fraction))
    done = 1.0 if step >= length else max(step - decay_start, 0) / (length - decay_start)
    height = (1 + math.cos(math.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
    return config.lr * (config.final_lr_fraction + (1 - config.final_lr_fraction) * height)
