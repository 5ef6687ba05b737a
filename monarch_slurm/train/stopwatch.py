"""A rank's own time in a step. Waiting in collectives makes all ranks' whole steps equally long."""

import contextlib
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from monarch_slurm import compat
from monarch_slurm.train.readings import Moment, now, seconds_between
from monarch_slurm.train.reports import RankTimes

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
