"""What the callbacks share: a `Loop` whose steps are a Trainer's updates of the weights."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from monarch_slurm.errors import NewerFormatError
from monarch_slurm.worker.loop import Loop
from monarch_slurm.worker.loop_actor import LoopActor

FORMAT = 1


def refuse(what: str, fix: str) -> ValueError:
    """The error for a setting whose state the callback cannot restore exactly."""
    return ValueError(f"RecoveryCallback cannot resume {what} exactly. {fix}")


class TrainerLoop:
    """Restores a Trainer's model and optimizers when it is made, and then counts its steps.

    `capture` returns the rest of the Trainer's state. After a restart, that state is in `saved`.
    `objects` are the script's own, as for `Loop`.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        schedulers: Sequence[Any],
        objects: Mapping[str, Any],
        capture: Callable[[], dict[str, Any]],
        count: int,
    ) -> None:
        if LoopActor.here is None:
            raise RuntimeError(
                "Training was started a second time, and a run saves only one. Give "
                "RecoveryCallback to one Trainer that trains once, and use no Loop beside it."
            )
        for module in model.modules():
            if isinstance(module, FullyShardedDataParallel):
                raise refuse("FSDP1", "Use FSDP2 (fully_shard).")
            if isinstance(module, FSDPModule):
                module.reshard()  # an evaluation leaves the outermost parameters gathered
        for optimizer in optimizers:
            if type(optimizer).__module__.startswith("bitsandbytes"):
                raise refuse("an optimizer of bitsandbytes", "Use one of torch, such as AdamW.")
        self._optimizers, self._schedulers, self._capture = optimizers, schedulers, capture
        self._restored: dict[str, Any] | None = None
        self._last_begun: int | None = None
        self._loss: torch.Tensor | None = None
        own: dict[str, Any] = {"model": model, "trainer": self}
        own |= {f"optimizer{number or ''}": each for number, each in enumerate(optimizers)}
        if taken := sorted(own.keys() & objects.keys()):
            raise TypeError(f"RecoveryCallback saves {taken} by itself. Choose other names.")
        self._loop = Loop(**own, **objects)
        self._steps = self._loop.steps(count, resizable=False)
        self.saved: dict[str, Any] | None = self._restored and self._restored["trainer"]

    def state_dict(self) -> dict[str, Any]:
        return self._restored or {
            "format": FORMAT,
            "trainer": self._capture(),
            "schedulers": [scheduler.state_dict() for scheduler in self._schedulers],
            "groups": [
                [{k: v for k, v in group.items() if k != "params"} for group in each.param_groups]
                for each in self._optimizers
            ],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise NewerFormatError("The Trainer's saved state", state["format"], FORMAT)
        self._restored = state

    def load_schedules(self) -> None:
        """Finish a restore. Call it after the hooks that begin an epoch, which may set the rate."""
        state, self._restored = self._restored, None
        if state is None:
            return
        for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(copy.deepcopy(saved))
        for optimizer, groups in zip(self._optimizers, state["groups"], strict=True):
            for group, saved in zip(optimizer.param_groups, groups, strict=True):
                for key, value in saved.items():
                    if torch.is_tensor(group.get(key)) and torch.is_tensor(value):
                        value = value.to(group[key].device)
                    group[key] = value

    @property
    def has_begun(self) -> bool:
        return self._last_begun is not None

    def begin_step(self, updates: int) -> None:
        """Call this before a step's data is read. It is the place at which the state is saved.

        `updates` is the Trainer's own count. While it stays the same, so does the step.
        """
        if updates != self._last_begun:
            self._last_begun = updates
            self._log_loss()
            if next(self._steps, None) is None:
                raise RuntimeError(
                    "The Trainer has gone past the number of steps that it had at the start. Set "
                    "max_steps, and do not change it while training."
                )

    def add_loss(self, loss: torch.Tensor) -> None:
        """Add a micro-batch's share to this step's loss."""
        share = loss.detach().float().mean()
        self._loss = share if self._loss is None else self._loss + share

    def log(self, scalars: Mapping[str, Any]) -> None:
        """Log those of the values that are single numbers."""
        for name, value in scalars.items():
            if isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1):
                self._loop.log({name: value})

    def _log_loss(self) -> None:
        loss, self._loss = self._loss, None
        self.log({"loss": loss})

    def finish(self) -> None:
        """Save the last step, and return once that checkpoint is written."""
        self._log_loss()
        self._steps.finish()

    def close(self) -> None:
        """Leave the loop after an error. The current step is not saved."""
        self._steps.close()
