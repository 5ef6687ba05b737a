"""Plants faults in workers, at a rank and a step. Tests put this folder on the workers' PYTHONPATH.

FAULTS names a folder with a `plan.json`. Each key of the plan is optional:

    hold_at: N          before step N, create `holding`, and wait until `released` exists
    hold_in_save: N     the same, part of the way through writing the checkpoint of step N
    hold_optimizer_at: N   the same, in the Nth step of a script's own optimizer
    raise_at: [R, N]    rank R raises before step N, every time
    nan_at: N           step N has a NaN loss, every time
    step_seconds: S     each step takes S seconds longer, in the job's first two runs
"""

import itertools
import json
import os
import time
from pathlib import Path


def plant(folder):
    import torch

    plan = json.loads((folder / "plan.json").read_text())
    tensors_saved = 0

    def hold():
        (folder / "holding").touch()
        while not (folder / "released").exists():
            time.sleep(0.02)

    if "hold_optimizer_at" in plan:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        steps = itertools.count(1)
        register_optimizer_step_pre_hook(
            lambda *_: hold() if next(steps) == plan["hold_optimizer_at"] else None
        )
        torch.set_num_threads(1)
        return

    from monarch_slurm.train.learner import Learner

    real_step, real_save = Learner.step, torch.save

    def step(self, number, *args):
        if number == plan.get("hold_at"):
            hold()
        if [self.groups.rank, number] == plan.get("raise_at"):
            raise ValueError("a planted bug")
        if number == plan.get("nan_at") and self.groups.rank == 0:
            self.model.lm_head.register_forward_hook(lambda _, __, output: output * float("nan"))
        if int(os.environ.get("SLURM_RESTART_COUNT", 0)) < 2:
            time.sleep(plan.get("step_seconds", 0))
        return real_step(self, number, *args)

    def save(tensor, writer):
        nonlocal tensors_saved
        if "hold_in_save" in plan and f"step-{plan['hold_in_save']:08d}" in writer._file.name:
            tensors_saved += 1
            if tensors_saved == 10:
                hold()
        real_save(tensor, writer)

    Learner.step, torch.save = step, save


if "FAULTS" in os.environ:
    plant(Path(os.environ["FAULTS"]))
