"""What the workers tell the controller about training."""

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


class NonFiniteLossError(ArithmeticError):
    """Every rank raises it, with the step, the loss and the gradient norm."""

    def __str__(self) -> str:
        step, loss, norm = self.args
        return (
            f"Step {step} gave a loss of {loss:g} and a gradient norm of {norm:g}, and was not "
            "applied. Lower optimizer.lr or check the data, then resume."
        )
