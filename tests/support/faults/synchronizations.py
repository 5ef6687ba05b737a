"""Counts how often each worker's host waits for its GPU, from the start of a step to the next.

Each rank appends lines of `[step, count]` to `synchronizations-RANK` in the plan's folder.
"""

import json
import os
import warnings

import torch

from monarch_slurm.train.learner import Learner


def plant(folder, item_at):
    """One `.item()` is planted, to show that the counting works."""
    real_step, read_count, counted = Learner.step, None, 0

    def step(self, number, *args):
        nonlocal read_count, counted
        if read_count:
            with (folder / f"synchronizations-{self.team.rank}").open("a") as log:
                log.write(json.dumps([number - 1, read_count() - counted]) + "\n")
        read_count = read_count or start_counting()
        counted = read_count()
        figures = real_step(self, number, *args)
        if number == item_at:
            figures["loss"].item()
        return figures

    Learner.step = step


def start_counting():
    """Returns a function that gives the count so far."""
    if os.environ.get("SIMULATED_GPUS"):
        import simulated_torch

        return simulated_torch.synchronization_count
    # On a real GPU, torch can warn of each operator that synchronises.
    messages = []
    warnings.filterwarnings("always", ".*called a synchronizing")
    warnings.showwarning = lambda message, *_, **__: messages.append(str(message))
    torch.cuda.set_sync_debug_mode("warn")
    return lambda: sum("called a synchronizing" in message for message in messages)
