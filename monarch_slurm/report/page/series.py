"""Reads curves back from TensorBoard's event files, and thins them out for drawing."""

import bisect
import math
import struct
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

_HEADER = struct.Struct("<QI")
_CRC_BYTES = 4
_LONGEST_RECORD_BYTES = 2**28


@dataclass
class ScalarSeries:
    """In the order of the steps, each once. Values that are not finite are left out."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    times: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def drop_from(self, step: int) -> None:
        kept = bisect.bisect_left(self.steps, step)
        del self.steps[kept:], self.times[kept:], self.values[kept:]

    def add(self, step: int, time: float, value: float) -> None:
        if self.steps and step <= self.steps[-1]:
            self.drop_from(step)
        if math.isfinite(value):
            self.steps.append(step)
            self.times.append(time)
            self.values.append(value)


def read_series(directory: Path, tags: Iterable[str]) -> dict[str, ScalarSeries]:
    found = {tag: ScalarSeries() for tag in tags}
    for path in filter(Path.is_file, sorted(directory.glob("*tfevents*"))):
        for event in _events_in_file(path):
            for value in event.summary.value:
                if (series := found.get(value.tag)) is not None:
                    series.add(event.step, event.wall_time, value.simple_value)
    return found


def _events_in_file(path: Path) -> Iterator[Any]:
    """Up to the end, or to where the file is torn. A running job may remove it."""
    try:
        with path.open("rb") as file:
            while len(header := file.read(_HEADER.size)) == _HEADER.size:
                length = _HEADER.unpack(header)[0]
                if not 0 < length < _LONGEST_RECORD_BYTES:
                    return
                if len(record := file.read(length + _CRC_BYTES)) < length + _CRC_BYTES:
                    return
                yield Event.FromString(record[:length])
    except (OSError, DecodeError):
        return
