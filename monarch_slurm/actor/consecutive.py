"""A list of numbers that stays small in a message, as long as most follow one another."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any


class IntRanges(Sequence[int]):
    """Each host gets the list of all hosts, whose plain form would make that quadratic."""

    def __init__(self, numbers: Iterable[int] = ()) -> None:
        self.spans: list[list[int]] = []
        """The first of each, and the one after its last."""
        for number in numbers:
            if self.spans and self.spans[-1][1] == number:
                self.spans[-1][1] += 1
            else:
                self.spans.append([number, number + 1])

    def __getstate__(self) -> dict[str, Any]:
        return {"spans": self.spans}

    @cached_property
    def _numbers(self) -> list[int]:
        return [number for span in self.spans for number in range(*span)]

    def __getitem__(self, index: Any) -> Any:
        return self._numbers[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)
