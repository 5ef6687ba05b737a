"""What the workers tell the controller about training."""

import re
from dataclasses import dataclass

from monarch_slurm.checkpoint.manifest import Position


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


@dataclass(frozen=True)
class Introduction:
    pid: int
    staged_bytes: int
    free_gpu_bytes: int


def note_step(error: BaseException, step: int) -> None:
    error.add_note(f"This was in training step {step}.")


def step_of(traceback: str) -> int | None:
    found = re.search(r"^This was in training step (\d+)\.$", traceback, re.M)
    return int(found[1]) if found else None


class GpuNotFreedError(RuntimeError):
    """The memory of workers that were killed is still taken."""


class NonFiniteLossError(ArithmeticError):
    """Every rank raises it, with the step, the loss and the gradient norm."""

    def __str__(self) -> str:
        step, loss, norm = self.args
        return (
            f"Step {step} gave a loss of {loss:g} and a gradient norm of {norm:g}, and was not "
            "applied. Lower optimizer.lr, check the data or set "
            "recovery.skip_non_finite, then resume."
        )
