"""The journal: a run's events as JSON lines, in numbered files that have one writer each.

Creating file N+1 exclusively is how a process takes the run over, and N+1 is its *epoch*. The new
file's header seals file N at the length its author read, so later lines of a deposed writer are
ignored.
"""

import contextlib
import json
import os
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from weakref import WeakSet

from monarch_slurm.errors import MonarchSlurmError, NewerFormatError
from monarch_slurm.rundir import RunDir, clock, exists_uncached
from monarch_slurm.rundir.events import Event, decode_event, encode_event, parse_json_line
from monarch_slurm.rundir.outage import wait_until_present
from monarch_slurm.rundir.redaction import Redactor

FORMAT = 1
RESERVE_BYTES = 256 * 1024
_MARK_BYTES = 128


class DeposedError(MonarchSlurmError):
    """Another process has taken the run over."""


@dataclass(frozen=True)
class Record:
    """The journal as it stood when it was read."""

    entries: list[tuple[int, Event]]
    """Each event with the epoch that wrote it."""
    epoch: int
    length: int
    mark: bytes = b""
    """The last bytes read. A later read compares them to check that the journal is the same."""
    bytes_read: int = field(default=0, compare=False)


NOTHING = Record([], 0, 0)

_seen: WeakSet[RunDir] = WeakSet()


def read(rundir: RunDir) -> Record:
    """Read all events. If this process has read the journal before, it waits out an outage."""
    return read_since(rundir, NOTHING, strict=True) or NOTHING


def read_since(rundir: RunDir, reached: Record, *, strict: bool) -> Record | None:
    """Read the events after `reached`, or return None if those read earlier are no longer valid.

    That happens if their writer had been deposed. A caller that will act on the result must be
    `strict`, which waits for an absent journal as `read` does, and raises I/O errors. One that only
    follows the journal gets no events during a file system outage.
    """
    if strict and rundir in _seen:
        wait_until_present(rundir)
    try:
        parts = _parts_after(rundir, reached)
    except OSError:
        if strict or not reached.epoch:
            raise
        parts = []
    if parts is None:
        return None
    if not parts:
        return replace(reached, entries=[], bytes_read=0)
    _seen.add(rundir)
    clock.sync_with(rundir.control)
    entries = [
        (epoch, event)
        for epoch, _, content in parts
        for line in content.split(b"\n")[:-1]
        if (event := decode_event(line))
    ]
    epoch, start, content = parts[-1]
    mark = (reached.mark if start else b"") + content[-_MARK_BYTES:]
    size = sum(len(content) for *_, content in parts)
    return Record(entries, epoch, start + len(content), mark[-_MARK_BYTES:], size)


def _parts_after(rundir: RunDir, reached: Record) -> list[tuple[int, int, bytes]] | None:
    """For each file from the oldest on, its epoch, where its new lines start, and those lines."""
    if (epochs := _epochs(rundir)) and reached.epoch and reached.epoch not in epochs:
        return None
    parts: list[tuple[int, int, bytes]] = []
    seal = None
    for epoch in reversed([epoch for epoch in epochs if epoch >= reached.epoch]):
        with _path(rundir, epoch).open("rb") as file:
            header = {k: v for k, v in parse_json_line(file.readline()).items() if type(v) is int}
            if header.get("format", FORMAT) > FORMAT:
                raise NewerFormatError(file.name, header["format"], FORMAT)
            start = reached.length if epoch == reached.epoch else 0
            overlap = reached.mark if start else b""
            file.seek(start - len(overlap))
            if (start and seal is not None and seal < start) or file.read(len(overlap)) != overlap:
                return None
            content = file.read()[: None if seal is None else seal - start]
        parts.insert(0, (epoch, start, content[: content.rfind(b"\n") + 1]))
        seal = header.get("previous_length")
    return parts


class Journal:
    """The writer of one epoch's file."""

    def __init__(self, rundir: RunDir, epoch: int, length: int, redactor: Redactor) -> None:
        self.epoch = epoch
        self._rundir = rundir
        self._length = length
        self._redactor = redactor
        self._unwritten = b""

    @classmethod
    def claim(
        cls, rundir: RunDir, seen: Record, *first: Event, redactor: Redactor | None = None
    ) -> "Journal":
        """Take the run over by creating the epoch after `seen`. Raises DeposedError if it exists.

        A launch gives its own `redactor`, because its recipe is not stored yet.
        """
        header = json.dumps({"format": FORMAT, "previous_length": seen.length}).encode() + b"\n"
        redactor = redactor or Redactor.of_run(rundir)
        content = header + b"".join(encode_event(redactor.redact_event(event)) for event in first)
        path = _path(rundir, seen.epoch + 1)
        aside = path.with_name(f".{secrets.token_hex(6)}.tmp")
        try:
            _write_at(rundir, aside, 0, content)
            os.link(aside, path)  # exclusive, also on NFS, and the file appears with its content
        except FileExistsError:
            # If NFS lost the server's reply and sent the request again, the link is our own.
            if not path.samefile(aside):
                raise DeposedError(f"Another process has just taken over {rundir}.") from None
        finally:
            aside.unlink(missing_ok=True)
        return cls(rundir, seen.epoch + 1, len(content), redactor)

    def require_current(self) -> None:
        """Raise DeposedError if another process has claimed a later epoch."""
        if exists_uncached(_path(self._rundir, self.epoch + 1)):
            raise DeposedError(f"Another process has taken over {self._rundir}.")

    def append(self, *added: Event) -> None:
        """Write events. If the disk is full or unreachable, they are kept for the next flush."""
        for event in added:
            self._unwritten += encode_event(self._redactor.redact_event(event))
        self.flush()

    def flush(self) -> bool:
        """Try to write the lines that were kept back. True if all lines are on the disk."""
        path = _path(self._rundir, self.epoch)
        with contextlib.suppress(OSError):
            if self._unwritten:
                _write_at(self._rundir, path, self._length, self._unwritten)
                self._length += len(self._unwritten)
                self._unwritten = b""
        return not self._unwritten


def reserve_space(rundir: RunDir) -> None:
    """Set aside room, so that a run on a full disk can still recover, stop and say why it ended."""
    with contextlib.suppress(OSError):
        if not rundir.reserve.exists() or rundir.reserve.stat().st_size < RESERVE_BYTES:
            rundir.reserve.write_bytes(os.urandom(RESERVE_BYTES))


def _write_at(rundir: RunDir, path: Path, offset: int, content: bytes) -> None:
    def write() -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    rundir.write_with_reserve(write)


def _epochs(rundir: RunDir) -> list[int]:
    stems = (path.stem for path in rundir.journal.glob("*.jsonl"))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def _path(rundir: RunDir, epoch: int) -> Path:
    return rundir.journal / f"{epoch:06d}.jsonl"
