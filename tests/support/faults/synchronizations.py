"""Counts how often each worker's host waits for its GPU, from the start of a step to the next.

Each rank appends lines of `[step, count]` to `synchronizations-RANK` in the plan's folder.
"""

import json
import os
import warnings

import torch

from monarch_slurm.fault_points import FaultPoint, plant


def count_synchronizations(folder, item_at):
    """One `.item()` is planted, to show that the counting works."""
    read_count, counted = None, 0

    def start_step(engine, step):
        nonlocal read_count, counted
        if read_count:
            with (folder / f"synchronizations-{engine.comm.rank}").open("a") as log:
                log.write(json.dumps([step - 1, read_count() - counted]) + "\n")
        read_count = read_count or start_counting()
        counted = read_count()

    def end_step(engine, step, metrics):
        if step == item_at:
            metrics["loss"].item()

    plant(FaultPoint.STEP_START, start_step)
    plant(FaultPoint.STEP_END, end_step)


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
