"""Figures and times of the device's, which the host reads later without stalling it.

A rank's own time in a step. Waiting in collectives makes all ranks' whole steps equally long.
"""

import contextlib
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from monarch_slurm import compat
from monarch_slurm.worker.protocol import RankTimes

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


_KEPT_STEPS = 100


class StepTimer:
    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._part: str | None = None
        self._marks: list[tuple[str | None, Moment]] = []
        self._data_seconds, self._samples = 0.0, 0
        self._unread: deque[tuple[list[tuple[str | None, Moment]], float, int]] = deque()
        self._steps: deque[RankTimes] = deque(maxlen=_KEPT_STEPS)
        self._queue_times: int | None = None
        for module in model.modules():
            if isinstance(module, FSDPModule):
                compat.wrap_fsdp_collectives(module, self._uncounted)

    def restart(self) -> None:
        """On the thread that will train."""
        self._unread.clear()
        self._steps.clear()
        if self._queue_times is not None:
            os.close(self._queue_times)
        self._queue_times = None
        if self._device.type == "cpu":
            with contextlib.suppress(OSError):
                self._queue_times = os.open("/proc/thread-self/schedstat", os.O_RDONLY)

    def begin_step(self) -> None:
        self._marks, self._data_seconds, self._samples = [], 0.0, 0

    @contextlib.contextmanager
    def reading(self, samples: int) -> Iterator[None]:
        """By the host's clock: a device that is still busy would hide the time."""
        began = self._host_clock()
        yield
        self._data_seconds += self._host_clock() - began
        self._samples += samples

    def start_part(self, part: str | None) -> None:
        self._part = part
        self._marks.append(
            (part, self._host_clock() if self._device.type == "cpu" else now(self._device))
        )

    def end_step(self) -> None:
        self._unread.append((self._marks, self._data_seconds, self._samples))
        self.begin_step()

    def read_step(self) -> None:
        """The oldest, which the device must have finished."""
        marks, data_seconds, samples = self._unread.popleft()
        seconds = {"data": data_seconds, "forward": 0.0, "backward": 0.0}
        for (part, began), (_, ended) in itertools.pairwise(marks):
            if part:
                seconds[part] += seconds_between(began, ended)
        if samples:
            self._steps.append(RankTimes(seconds, samples))

    def take_typical(self) -> RankTimes | None:
        """The median step since the last call."""
        steps = sorted(self._steps, key=lambda step: step.total)
        self._steps.clear()
        return steps[(len(steps) - 1) // 2] if steps else None

    def _uncounted(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if (part := self._part) is None:
                return method(*args, **kwargs)
            self.start_part(None)
            result = method(*args, **kwargs)
            self.start_part(part)
            return result

        return call

    def _host_clock(self) -> float:
        """CPU workers that share cores take turns unevenly, so waiting for one is left out."""
        if self._queue_times is None:
            return time.perf_counter()
        return time.perf_counter() - int(os.pread(self._queue_times, 64, 0).split()[1]) / 1e9
