"""A checkpoint's manifest: the size and checksum of each file, and where training stood."""

import errno
import hashlib
import json
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from monarch_slurm.errors import CheckpointError, NewerFormatError
from monarch_slurm.rundir import Progress, known_fields, replace_file

FORMAT = 1
NAME = "manifest.json"
_RETRY_SECONDS = (0.1, 2, 20)

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Position:
    """How far training has come. The data and the schedule follow from it."""

    step: int = 0
    samples: int = 0
    loss: float | None = None
    validation_loss: float | None = None
    training_seconds: float = 0.0
    mixture_starts: tuple[tuple[int, int], ...] = ()
    """The step and the first sample of each change of mixture so far."""

    def as_progress(self, time: float) -> Progress:
        return Progress(
            time=time,
            step=self.step,
            loss=self.loss,
            validation_loss=self.validation_loss,
            training_seconds=self.training_seconds,
        )


@dataclass(frozen=True)
class FileRecord:
    """The size and checksum of one file of a checkpoint."""

    name: str
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Damage:
    """A file that is not as the manifest records it. As text, it names the file and the problem."""

    file: FileRecord
    problem: str

    def __str__(self) -> str:
        return f"{self.file.name} {self.problem}"


@dataclass(frozen=True)
class Manifest:
    """The content of `manifest.json`, which also holds a checksum of itself."""

    position: Position
    files: list[FileRecord]

    def write(self, directory: Path) -> None:
        content = {"format": FORMAT, **asdict(self)}
        text = json.dumps({**content, "sha256": _digest(content)}, indent=1)
        replace_file(directory / NAME, text.encode() + b"\n")

    @classmethod
    def read(cls, directory: Path) -> "Manifest":
        try:
            content = json.loads(_with_retries((directory / NAME).read_bytes))
            # Check the checksum first, so that a damaged version is not taken for a newer format.
            if content.pop("sha256") != _digest(content):
                raise CheckpointError(f"{NAME} does not match its own checksum")
            if content["format"] > FORMAT:
                raise NewerFormatError(directory / NAME, content["format"], FORMAT)
            position = Position(**known_fields(Position, content["position"]))
            starts = tuple((step, first) for step, first in position.mixture_starts)
            position = replace(position, mixture_starts=starts)
            files = [FileRecord(**record) for record in content["files"]]
            if outside := [file.name for file in files if "/" in file.name]:
                raise CheckpointError(f"{NAME} names {outside[0]}, which is outside its folder")
            return cls(position, files)
        except OSError as error:
            raise CheckpointError(f"{NAME} cannot be read: {error.strerror}") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise CheckpointError(f"{NAME} is damaged") from None


def find_damage(directory: Path, records: Iterable[FileRecord]) -> Damage | None:
    """Check the size and checksum of each file, and return the first damage found."""
    for record in records:
        path = directory / record.name
        try:
            if (size := _with_retries(path.stat).st_size) != record.bytes:
                return Damage(record, f"has {size} bytes instead of {record.bytes}")
            if _with_retries(partial(_checksum, path)) != record.sha256:
                return Damage(record, "does not match its checksum")
        except OSError as error:
            return Damage(record, f"cannot be read: {error.strerror}")
    return None


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _with_retries(read: Callable[[], T]) -> T:
    """Retry a read after a network file system's transient errors, which are not damage."""
    for pause in _RETRY_SECONDS:
        try:
            return read()
        except OSError as error:
            if error.errno not in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ESHUTDOWN):
                raise
        time.sleep(pause)
    return read()


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
