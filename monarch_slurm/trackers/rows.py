"""Turns TensorBoard's records into one row for each step, and leaves out what a tracker has.

A step has several records, such as those of its training and its validation, and a tracker takes
each step only once. A row is therefore held back until a later step has been logged.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rundir.tfevents import FilePosition, read_scalars

RECOVERY_COUNT = "recovery/count"


@dataclass
class Row:
    """All scalars of one step, and the time at which the first of them was logged."""

    step: int
    time: float
    scalars: dict[str, float]


@dataclass
class Sent:
    """How much of a run a tracker has: its steps up to `step`, and this many recoveries."""

    step: int = -1
    recoveries: float = 0


class RowReader:
    """Follows a run's event files. It gives each step once, even if the step is trained again."""

    def __init__(self, directory: Path, first_generation: int, sent: Sent) -> None:
        self._directory, self._sent = directory, sent
        self._position = FilePosition.start_of(first_generation)
        """Where the row begins that was held back. Rereading it notices if it was removed."""
        self._recovery: dict[str, float] = {}
        """A recovery is logged at a step that may have been sent, so it joins the next row."""
        self.held_back: Row | None = None
        """The newest row, which may still grow."""

    def read(self) -> Iterator[Row]:
        """Yield the rows that have become complete since the last call."""
        row = None
        for position, step, time, scalars in read_scalars(self._directory, self._position):
            if row and step > row.step:
                self._sent.step, self._position = row.step, position
                yield self._with_recovery(row)
                row, self._recovery = None, {}
            if not row:
                self._position = position
            if RECOVERY_COUNT in scalars:
                if scalars[RECOVERY_COUNT] > self._sent.recoveries:
                    self._recovery, self._sent.recoveries = scalars, scalars[RECOVERY_COUNT]
            elif row and step == row.step:
                row.scalars |= scalars
            elif not row and step > self._sent.step:
                row = Row(step, time, scalars)
        self.held_back = row and self._with_recovery(row)

    def _with_recovery(self, row: Row) -> Row:
        return Row(row.step, row.time, row.scalars | self._recovery)


def awaits_validation(row: Row, recipe: Recipe) -> bool:
    """True if the step may have a validation that is not logged yet."""
    train = recipe.train
    is_due = row.step == train.steps or bool(train.eval_every and not row.step % train.eval_every)
    is_validated = any(tag.startswith("validation/") for tag in row.scalars)
    return is_due and not is_validated and not recipe.run.runs_user_code
