"""The journal: a run's events as JSON lines, in numbered files that have one writer each.

Creating file N+1 exclusively is how a process takes the run over, and N+1 is its *epoch*. The new
file's header seals file N at the length its author read, so later lines of a deposed writer are
ignored.
"""

import contextlib
import errno
import json
import os
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from monarch_slurm import clock, events
from monarch_slurm.errors import MonarchSlurmError, NewerFormatError, OutageError
from monarch_slurm.events import Event
from monarch_slurm.outage import sit_out
from monarch_slurm.rundir import RunDir, is_listed, known_fields

FORMAT = 1
RESERVE_BYTES = 256 * 1024

_EVENT_TYPES = {
    name: value
    for name, value in vars(events).items()
    if isinstance(value, type) and issubclass(value, Event)
}


class DeposedError(MonarchSlurmError):
    """Another process has taken the run over."""


@dataclass(frozen=True)
class Record:
    """The journal as it stood when it was read."""

    entries: list[tuple[int, Event]]
    """Each event with the epoch that wrote it."""
    epoch: int
    length: int


_seen: WeakKeyDictionary[RunDir, tuple[int, int]] = WeakKeyDictionary()
"""The last version of each journal that this process has found."""


def version(rundir: RunDir) -> tuple[int, int]:
    """Changes whenever the journal does, and is cheap to find. It stays through an outage."""
    with contextlib.suppress(OSError):
        if epochs := _epochs(rundir):
            with _path(rundir, epochs[-1]).open("rb") as file:  # NFS renews the size on opening
                _seen[rundir] = epochs[-1], os.fstat(file.fileno()).st_size
    return _seen.get(rundir, (0, 0))


def read(rundir: RunDir) -> Record:
    """A journal that was there before is waited for, and never taken for an empty one."""
    if rundir in _seen and (problem := sit_out(rundir, _why_unreadable)):
        raise OutageError(rundir, problem)
    epochs = _epochs(rundir)
    if epochs:
        clock.set_by(rundir.control)
        _seen.setdefault(rundir, (0, 0))
    entries: list[tuple[int, Event]] = []
    seal = None
    length = 0
    for epoch in reversed(epochs):
        path = _path(rundir, epoch)
        content = path.read_bytes()[:seal]
        if epoch == epochs[-1]:
            length = content.rfind(b"\n") + 1
        header, *lines = [_parse(line) for line in content.split(b"\n")[:-1]] or [{}]
        if header.get("format", FORMAT) > FORMAT:
            raise NewerFormatError(path, header["format"], FORMAT)
        seal = header.get("previous_length")
        entries[:0] = [(epoch, event) for line in lines if (event := _event(line))]
    return Record(entries, epochs[-1] if epochs else 0, length)


class Journal:
    """The writing end of one epoch."""

    def __init__(self, rundir: RunDir, epoch: int, length: int) -> None:
        self.epoch = epoch
        self._rundir = rundir
        self._length = length
        self._unwritten = b""

    @classmethod
    def claim(cls, rundir: RunDir, seen: Record, *first: Event) -> "Journal":
        """Take the run over as `seen` shows it. Raises DeposedError if someone else was quicker."""
        header = json.dumps({"format": FORMAT, "previous_length": seen.length}).encode() + b"\n"
        content = header + b"".join(map(_line, first))
        path = _path(rundir, seen.epoch + 1)
        aside = path.with_name(f".{secrets.token_hex(6)}.tmp")
        try:
            _write_at(rundir, aside, 0, content)
            os.link(aside, path)  # exclusive, also on NFS, and the file appears with its content
        except FileExistsError:
            raise DeposedError(f"Another process has just taken over {rundir}.") from None
        finally:
            aside.unlink(missing_ok=True)
        return cls(rundir, seen.epoch + 1, len(content))

    def require_current(self) -> None:
        if is_listed(_path(self._rundir, self.epoch + 1)):
            raise DeposedError(f"Another process has taken over {self._rundir}.")

    def append(self, event: Event) -> None:
        """Lines that a full or absent disk refuses are kept, and go out with the next flush."""
        self._unwritten += _line(event)
        self.flush()

    def flush(self) -> bool:
        """Whether all lines are on the disk."""
        path = _path(self._rundir, self.epoch)
        with contextlib.suppress(OSError):
            if self._unwritten:
                _write_at(self._rundir, path, self._length, self._unwritten)
                self._length += len(self._unwritten)
                self._unwritten = b""
        return not self._unwritten


def reserve_space(rundir: RunDir) -> None:
    """Set aside room in which the journal can say why a run ended on a full disk."""
    with contextlib.suppress(OSError):
        rundir.reserve.write_bytes(os.urandom(RESERVE_BYTES))


def _write_at(rundir: RunDir, path: Path, offset: int, content: bytes) -> None:
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not rundir.reserve.exists():
            raise
        rundir.reserve.unlink()
        _write_at(rundir, path, offset, content)


def _why_unreadable(rundir: RunDir) -> str | None:
    try:
        os.listdir(rundir.journal)
    except OSError as error:
        return error.strerror
    return None


def _epochs(rundir: RunDir) -> list[int]:
    return sorted(int(path.stem) for path in rundir.journal.glob("*.jsonl") if path.stem.isdigit())


def _path(rundir: RunDir, epoch: int) -> Path:
    return rundir.journal / f"{epoch:06d}.jsonl"


def _line(event: Event) -> bytes:
    return json.dumps({"event": type(event).__name__, **vars(event)}).encode() + b"\n"


def _parse(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(line)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _event(values: dict[str, Any]) -> Event | None:
    """None for a damaged line, and for an event that only a later release knows."""
    try:
        kind = _EVENT_TYPES[values["event"]]
        return kind(**known_fields(kind, values))
    except (KeyError, TypeError):
        return None
