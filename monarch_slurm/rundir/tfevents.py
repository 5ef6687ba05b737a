"""Writes and reads TensorBoard's event files.

Each generation writes one file. When a run goes back to an earlier step, the later points are cut
from the files, so that together they hold each step once.
"""

import bisect
import contextlib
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
from typing import NamedTuple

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
# This file must sort first, as TensorBoard's Python loader follows only the last file.
_HYPERPARAMETERS = f"events.out.tfevents.{0:010d}.before-training"
# A record is the event's length and a checksum, and then the event and another checksum.
_HEADER = struct.Struct("<Q4x")
_CHECKSUM_BYTES = 4


class EventWriter:
    """Writes one generation's event file, after removing all points beyond `resumed_step`."""

    def __init__(self, directory: Path, generation: int, resumed_step: int) -> None:
        directory.mkdir(exist_ok=True)
        self.logged_step, self.validated_step = _keep_up_to(directory, resumed_step)
        """The last steps that earlier generations logged and validated."""
        first_step = self.logged_step + 1
        path = directory / f"events.out.tfevents.{generation:010d}.from-step-{first_step}"
        self._file = path.open("wb", buffering=0)
        try:
            self._write(file_version="brain.Event:2")
            # This makes a running TensorBoard forget the removed steps that it has already read.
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
        """Append one step's values. An OSError leaves the file unchanged, so a retry is safe."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        values += [_text(tag, text) for tag, text in (texts or {}).items()]
        self._write(wall_time, step=step, summary=Summary(value=values))

    def sync(self) -> None:
        """Flush the file to disk."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _write(self, wall_time: float | None = None, **fields: object) -> None:
        event = Event(wall_time=wall_time or time.time(), **fields)
        start, rest = self._file.tell(), _record(event)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:  # A part of a record would hide all later ones from TensorBoard.
            self._file.truncate(self._file.seek(start))
            raise


def write_hyperparameters(directory: Path, values: Mapping[str, object]) -> None:
    """Record values for the HParams view, which takes the folder's scalars as their metrics."""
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
    version = Event(wall_time=time.time(), file_version="brain.Event:2")
    event = Event(wall_time=time.time(), summary=Summary(value=[summary]))
    replace_file(directory / _HYPERPARAMETERS, _record(version) + _record(event))


def _record(event: Event) -> bytes:
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()


def _text(tag: str, text: str) -> Summary.Value:
    """Make a text summary. TensorBoard shows Markdown, so the text is indented to stay as it is."""
    block = "\n".join(f"    {line}" for line in re.split(r"\r\n?|\n", text))
    value = Summary.Value(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    value.tensor.string_val.append(block.encode(errors="replace"))
    return value


def _keep_up_to(directory: Path, step: int) -> tuple[int, int]:
    """Remove the points after `step`. Returns the last step kept, and the last validated."""
    logged, validated = 0, -1
    for path in sorted(directory.iterdir(), reverse=True):
        if not (match := _NAME.fullmatch(path.name)):
            continue
        length, is_needed = 0, False
        for event, end in _read_events(path):
            if event.summary.value and event.step > step:
                break
            length = end
            if event.summary.value:
                is_needed, logged = True, max(logged, event.step)
                if event.summary.value[0].tag.startswith("validation/"):
                    validated = max(validated, event.step)
        if not is_needed:
            path.unlink()
        elif length < path.stat().st_size:
            replace_file(path, path.read_bytes()[:length])
        if logged >= int(match[1]):  # No earlier file has later points.
            break
    return logged, validated


def _read_events(path: Path, offset: int = 0) -> Iterator[tuple[Event, int]]:
    """Yield each event of a file with the offset of its end. Stop at a truncated or damaged one.

    TensorBoard's own reader gives no offsets, which truncation needs. It also checks checksums in
    pure Python, which made it 13 times slower on 5,000 steps of 10 scalars.
    """
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        file.seek(offset)
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            (length,) = _HEADER.unpack(header)
            offset += _HEADER.size + length + _CHECKSUM_BYTES
            if not length or offset > size:
                return
            try:
                yield Event.FromString(file.read(length + _CHECKSUM_BYTES)[:length]), offset
            except DecodeError:
                return


class FilePosition(NamedTuple):
    """A place between two records. It stays valid when later points are cut from the files."""

    name: str
    offset: int

    @classmethod
    def start_of(cls, generation: int) -> "FilePosition":
        return cls(f"events.out.tfevents.{generation:010d}", 0)


def read_scalars(
    directory: Path, start: FilePosition
) -> Iterator[tuple[FilePosition, int, float, dict[str, float]]]:
    """Yield the position, step, wall time and scalars of each record from `start` on."""
    for path in sorted(directory.glob("*tfevents*")):
        if path.name < start.name or not _NAME.fullmatch(path.name):
            continue
        offset = start.offset if path.name == start.name else 0
        with contextlib.suppress(FileNotFoundError):  # A running job may remove the file.
            for event, end in _read_events(path, offset):
                values = (each for each in event.summary.value if each.HasField("simple_value"))
                if scalars := {each.tag: each.simple_value for each in values}:
                    yield FilePosition(path.name, offset), event.step, event.wall_time, scalars
                offset = end


@dataclass
class ScalarSeries:
    """One tag's points in step order, each step once, without values that are not finite."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    times: "array[float]" = field(default_factory=lambda: array("d"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def drop_from(self, step: int) -> None:
        kept = bisect.bisect_left(self.steps, step)
        del self.steps[kept:], self.times[kept:], self.values[kept:]

    def add(self, step: int, time: float, value: float) -> None:
        """Add a point. It replaces any points at this step or later."""
        if self.steps and step <= self.steps[-1]:
            self.drop_from(step)
        if math.isfinite(value):
            self.steps.append(step)
            self.times.append(time)
            self.values.append(value)


def read_series(directory: Path, tags: Iterable[str]) -> dict[str, ScalarSeries]:
    """Read the scalars with the given tags from all event files in a folder."""
    found = {tag: ScalarSeries() for tag in tags}
    for path in filter(Path.is_file, sorted(directory.glob("*tfevents*"))):
        with contextlib.suppress(OSError):  # A running job may remove the file.
            for event, _ in _read_events(path):
                for value in event.summary.value:
                    if (series := found.get(value.tag)) is not None:
                        series.add(event.step, event.wall_time, value.simple_value)
    return found
