"""Measures a rank's own work in a script's steps, by which slow ranks are found."""

import contextlib
from collections.abc import Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from monarch_slurm.train.metrics import StepTimer, StepTimes
from monarch_slurm.worker.protocol import WHOLE_STEP, RankTimes

_SAMPLES = 5
"""How many updates are timed after each of the controller's questions."""


class ScriptTimer:
    """Times a rank from an optimizer's update to the last gradient of the next backward pass.

    All ranks update at about the same moment, and DDP makes them wait only after the last gradient.
    FSDP's waits are left out. Any other collective in between lasts until the slowest rank arrives,
    so it can hide a slow rank but cannot make a healthy one look slow.

    The hooks are on parameters and optimizers. Hooks on modules would make torch.compile recompile.
    """

    def __init__(self, modules: Sequence[torch.nn.Module], device: torch.device) -> None:
        self._model, self._device = torch.nn.ModuleList(modules), device
        self._timer = StepTimer(self._model, device)
        self._timer.adopt_thread()
        self._hooks: list[RemovableHandle] = []
        self._finished: list[StepTimes] = []
        self._current: StepTimes | None = None
        self._with_gradient: set[torch.Tensor] = set()
        self._marks_to_last_gradient = 0

    def take_typical_times(self) -> RankTimes | None:
        """Return the median of the times since the last call, and start to take new ones."""
        finished, self._finished, seconds = self._finished, [], []
        if finished and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        with contextlib.suppress(RuntimeError):  # events in a captured CUDA graph have no time
            seconds = sorted(sum(times.seconds_by_part().values()) for times in finished)
        if not self._hooks:
            trained = (p for p in self._model.parameters() if p.requires_grad)
            self._hooks = [p.register_post_accumulate_grad_hook(self._on_gradient) for p in trained]
            self._hooks.append(register_optimizer_step_post_hook(self._on_update))
        return RankTimes({WHOLE_STEP: seconds[(len(seconds) - 1) // 2]}, 1) if seconds else None

    def begin_step(self) -> None:
        if self._current:
            self._timer.start_part("forward")

    def end_step(self) -> None:
        """Stop the clock, since the time between steps is ours and not the script's."""
        if self._current:
            self._timer.start_part(None)
        if len(self._finished) >= _SAMPLES:
            self.stop()

    def stop(self) -> None:
        """Remove the hooks, until the next call of `take_typical_times`."""
        self._end_sample()
        while self._hooks:
            self._hooks.pop().remove()

    def _on_update(self, *_: object) -> None:
        self._end_sample()
        self._current = self._timer.start_step()
        self._timer.start_part("forward")

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if parameter in self._with_gradient:  # a second backward pass follows the first one's wait
            self._end_sample()
        elif self._current:
            self._with_gradient.add(parameter)
            self._timer.mark()
            self._marks_to_last_gradient = len(self._current.marks)

    def _end_sample(self) -> None:
        if self._current:
            self._timer.start_part(None)
            if self._with_gradient:
                self._finished.append(
                    StepTimes(marks=self._current.marks[: self._marks_to_last_gradient])
                )
        self._current = None
        self._with_gradient.clear()
