"""A task in which rank 1 skips a collective of its own group, once."""

from pathlib import Path

import torch
import torch.distributed as dist

from monarch_slurm import Task


class Skipping(Task):
    _calls = 0

    def model(self):
        return torch.nn.Linear(2, 2)

    def dataset(self):
        return torch.ones(12, 2)

    def loss(self, model, batch):
        self._calls += 1
        if self._calls == 1:
            self._group = dist.new_group()
        skipped = Path(f"{self.recipe.run.dir}.skipped")
        if (dist.get_rank(), self._calls) == (1, 4) and not skipped.exists():
            skipped.touch()
        else:
            dist.all_reduce(torch.zeros(1), group=self._group)
        return model(batch).square().mean()
