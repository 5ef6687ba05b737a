"""The built-in trainer's steps, as a profile sees them."""

from collections.abc import Callable
from typing import Any

from monarch_slurm.train.profiling import Tracer
from monarch_slurm.train.stepper import StepLoop


class TracedStepLoop(StepLoop):
    """A trace is written after the step's clock has stopped, so that is not training time."""

    def __init__(self, tracer: Tracer, *details: Any) -> None:
        super().__init__(*details)
        self._tracer = tracer

    def _start(self, step: int, wait_for_copy: Callable[[], None], ends_grant: bool) -> None:
        with self._tracer.step(step):
            super()._start(step, wait_for_copy, ends_grant)
