"""What the workers tell the controller about training."""

from dataclasses import dataclass

from monarch_slurm.checkpoint.manifest import Position


@dataclass(frozen=True)
class StepMetrics:
    step: int
    loss: float
    learning_rate: float
    grad_norm: float
    seconds: float


@dataclass(frozen=True)
class StepsDone:
    position: Position
    steps: list[StepMetrics]
    memory_bytes: int
    """The peak of the worker that used the most: device memory on GPUs, else resident memory."""


@dataclass(frozen=True)
class Validated:
    position: Position


class NonFiniteLossError(ArithmeticError):
    """Every rank raises it, with the step, the loss and the gradient norm."""

    def __str__(self) -> str:
        step, loss, norm = self.args
        return (
            f"Step {step} gave a loss of {loss:g} and a gradient norm of {norm:g}, and was not "
            "applied. Lower optimizer.lr or check the data, then resume."
        )
