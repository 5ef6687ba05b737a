"""A Lightning script that resumes exactly after any fault, by means of one callback.

It learns the sine of a product, and downloads nothing.
"""

import os

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

from monarch_slurm.integrations.lightning import RecoveryCallback


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.network(inputs), inputs.prod(1, keepdim=True).sin())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.02)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    max_steps=300,
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    callbacks=[RecoveryCallback()],
)
trainer.fit(Regression(), DataLoader(torch.randn(4096, 2), batch_size=64, shuffle=True))
