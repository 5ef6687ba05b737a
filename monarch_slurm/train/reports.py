"""What the workers tell the controller about training."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

from monarch_slurm.checkpoint.manifest import Position

STALL = "recovery/stall_seconds"


@dataclass(frozen=True)
class StepMetrics:
    step: int
    seconds: float
    scalars: dict[str, float]
    """By TensorBoard tag."""


@dataclass(frozen=True)
class StepsDone:
    position: Position
    steps: list[StepMetrics]


@dataclass(frozen=True)
class Validated:
    position: Position
    scalars: dict[str, float]
    texts: list[str]


@dataclass(frozen=True)
class OwnTimes:
    """Of one rank in one step."""

    seconds: dict[str, float]
    """By the part of the step."""
    samples: int

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


@dataclass(frozen=True)
class Holdings:
    """Where a replica stands that has trained in an earlier generation."""

    position: Position
    recent: list[StepsDone | Validated]
    owes_sync: bool


@dataclass(frozen=True)
class Introduction:
    pid: int
    staged_bytes: int
    free_gpu_bytes: int
    holdings: Holdings | None
    """From a replica's first rank."""


@contextlib.contextmanager
def in_step(step: int) -> Iterator[None]:
    """Notes the step on an exception, for `step_of` to find in its traceback."""
    try:
        yield
    except Exception as error:
        error.add_note(f"This was in training step {step}.")
        raise


def step_of(traceback: str) -> int | None:
    found = re.findall(r"^This was in training step (\d+)\.$", traceback, re.M)
    return min(map(int, found), default=None)


class GpuNotFreedError(RuntimeError):
    """The memory of workers that were killed is still taken."""


class CorruptionError(RuntimeError):
    """Every rank raises it, with the odd rank if a majority shows one."""


class NonFiniteLossError(ArithmeticError):
    """Every rank raises it, with the step, the loss and the gradient norm."""

    def __str__(self) -> str:
        step, loss, norm = self.args
        return (
            f"Step {step} gave a loss of {loss:g} and a gradient norm of {norm:g}, and was not "
            "kept. Lower optimizer.lr, check the data or set "
            "recovery.skip_non_finite, then resume."
        )
