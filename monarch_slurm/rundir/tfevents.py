"""TensorBoard's event files: one a generation, which together hold each step once.

Reads curves back from TensorBoard's event files, and thins them out for drawing.
"""

import bisect
import io
import math
import os
import re
import struct
import time
from array import array
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.plugins.hparams import metadata as hparams
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.summary.writer.record_writer import RecordWriter

from monarch_slurm.rundir import replace_file

# TensorBoard reads files in name order. Its own names start with a clock, which may go back.
_NAME = re.compile(r"events\.out\.tfevents\.[0-9]{10}\.from-step-([0-9]+)")
# It must come first, as TensorBoard's Python loader follows only the last file.
_HYPERPARAMETERS = f"events.out.tfevents.{0:010d}.before-training"
_LENGTH = struct.Struct("<Q")
_HEADER_BYTES, _FOOTER_BYTES = 12, 4


class EventWriter:
    def __init__(self, directory: Path, generation: int, resumed_step: int) -> None:
        directory.mkdir(exist_ok=True)
        self.logged_step, self.validated_step = _keep_up_to(directory, resumed_step)
        """The last that earlier generations have points of."""
        first_step = self.logged_step + 1
        self._file = (
            directory / f"events.out.tfevents.{generation:010d}.from-step-{first_step}"
        ).open("wb", buffering=0)
        try:
            self._write(file_version="brain.Event:2")
            # For a TensorBoard that is running, and has already read the steps that were dropped.
            self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))
        except OSError:
            self.close()
            raise

    def add(
        self,
        step: int,
        scalars: dict[str, float],
        texts: dict[str, str] | None = None,
        wall_time: float | None = None,
    ) -> None:
        """If this raises OSError, nothing has been added, and the call can be repeated."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        values += [_text(tag, text) for tag, text in (texts or {}).items()]
        self._write(wall_time, step=step, summary=Summary(value=values))

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _write(self, wall_time: float | None = None, **fields: object) -> None:
        event = Event(wall_time=wall_time or time.time(), **fields)
        RecordWriter(buffer := io.BytesIO()).write(event.SerializeToString())
        start, rest = self._file.tell(), buffer.getvalue()
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:  # a part of a record would hide all later ones from TensorBoard
            self._file.truncate(self._file.seek(start))
            raise


def write_hyperparameters(directory: Path, values: Mapping[str, object]) -> None:
    """For the HParams view, which takes the scalars in the same folder for the run's metrics."""
    content = HParamsPluginData(version=hparams.PLUGIN_DATA_VERSION)
    for name, value in values.items():
        entry = content.session_start_info.hparams[name]
        if isinstance(value, bool):
            entry.bool_value = value
        elif isinstance(value, int | float):
            entry.number_value = value
        else:
            entry.string_value = "null" if value is None else str(value)
    summary = Summary.Value(
        tag=hparams.SESSION_START_INFO_TAG,
        metadata=hparams.create_summary_metadata(content),
        tensor=hparams.NULL_TENSOR,
    )
    records = RecordWriter(buffer := io.BytesIO())
    for fields in ({"file_version": "brain.Event:2"}, {"summary": Summary(value=[summary])}):
        records.write(Event(wall_time=time.time(), **fields).SerializeToString())
    replace_file(directory / _HYPERPARAMETERS, buffer.getvalue())


def _text(tag: str, text: str) -> Summary.Value:
    """TensorBoard shows Markdown, in which only an indented block stays as it is."""
    block = "\n".join(f"    {line}" for line in re.split(r"\r\n?|\n", text))
    value = Summary.Value(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(block.encode(errors="replace"))
    return value


def _keep_up_to(directory: Path, step: int) -> tuple[int, int]:
    """Later steps will be trained again. Returns the last step kept, and the last validated."""
    logged, validated = 0, -1
    for path in sorted(directory.iterdir(), reverse=True):
        if not (match := _NAME.fullmatch(path.name)):
            continue
        content, length, is_needed = path.read_bytes(), 0, False
        for event, end in _events(content):
            if event.summary.value and event.step > step:
                break
            length = end
            if event.summary.value:
                is_needed, logged = True, max(logged, event.step)
                if event.summary.value[0].tag.startswith("validation/"):
                    validated = max(validated, event.step)
        if not is_needed:
            path.unlink()
        elif length < len(content):
            replace_file(path, content[:length])
        if logged >= int(match[1]):  # so no earlier file has later points
            break
    return logged, validated


def _events(content: bytes) -> Iterator[tuple[Event, int]]:
    """With where each ends."""
    offset = 0
    while (start := offset + _HEADER_BYTES) <= len(content):
        end = start + _LENGTH.unpack_from(content, offset)[0]
        if end == start or (offset := end + _FOOTER_BYTES) > len(content):
            return  # torn by a crash
        try:
            yield Event.FromString(content[start:end]), offset
        except DecodeError:
            return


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
