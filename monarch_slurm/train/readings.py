"""Figures and times of the device's, which the host reads later without stalling it."""

import time
from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor

Moment: TypeAlias = "float | torch.cuda.Event"


def now(device: torch.device) -> Moment:
    """When the device will have done all that has been asked of it so far."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(first: Moment, second: Moment) -> float:
    """Both must have passed."""
    if isinstance(first, float) and isinstance(second, float):
        return second - first
    assert isinstance(first, torch.cuda.Event) and isinstance(second, torch.cuda.Event)
    return float(first.elapsed_time(second)) / 1000


class AsyncMetrics:
    def __init__(self, figures: Mapping[str, Tensor], device: torch.device) -> None:
        self._names = list(figures)
        self._values = torch.stack(list(figures.values())).to("cpu", non_blocking=True)
        self.taken_at = now(device)

    def is_ready(self) -> bool:
        return isinstance(self.taken_at, float) or bool(self.taken_at.query())

    def read(self) -> dict[str, float]:
        """A step's one wait for the device."""
        if not isinstance(self.taken_at, float):
            self.taken_at.synchronize()
        return dict(zip(self._names, self._values.tolist(), strict=True))
