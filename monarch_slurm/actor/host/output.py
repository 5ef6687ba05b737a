"""Writes what procs print to their logs, and carries it to the main program, tagged by rank."""

import bisect
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from monarch_slurm.actor.shape import describe_ranks
from monarch_slurm.actor.transport.messages import OutputLine

MAX_BYTES = 128 * 1024 * 1024
WINDOW_SECONDS = 0.1
MAX_LINES = 2000
"""The most lines shown per window. The rest go only to the proc's log, or wait if it has no log."""
_MAX_CHARACTERS = 256 * 1024
"""The most characters in one window. It applies only to procs that have logs."""
_MAX_LINE_BYTES = 16 * 1024


class CappedLog:
    """A log file of limited size. When it is full, it is renamed to `NAME.1`, overwriting that.

    Several writers may append to one path.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: IO[bytes] | None = None

    def write(self, data: bytes) -> None:
        try:
            while (file := self._opened()) and os.fstat(file.fileno()).st_size >= MAX_BYTES:
                with contextlib.suppress(FileNotFoundError):  # another writer was quicker
                    if os.path.samestat(os.fstat(file.fileno()), self._path.stat()):
                        self._path.replace(f"{self._path}.1")
                self.close()
            file.write(data)
        except OSError:  # a full or absent disk must not stop the writer
            self.close()

    def close(self) -> None:
        if file := self._file:
            self._file = None
            with contextlib.suppress(OSError):
                file.close()

    def _opened(self) -> IO[bytes]:
        self._file = self._file or self._path.open("ab", buffering=0)
        return self._file


def format_ranks(label: str, ranks: Iterable[int]) -> str:
    """Names some ranks of a mesh, as in `rank 3` or `ranks 0-7`."""
    which = describe_ranks(ranks)
    return f"{'ranks' if label == 'rank' and not which.isdigit() else label} {which}"


def format_line(line: OutputLine) -> str:
    """Formats a line of output, prefixed with the ranks that printed it."""
    label, _, text, ranks = line
    return f"[{format_ranks(label, ranks).strip()}] {text}\n"


def print_lines(lines: list[OutputLine]) -> None:
    """Writes lines of output to this process's stdout or stderr, according to their origin."""
    with contextlib.suppress(OSError, ValueError):
        for line in lines:
            (sys.stdout if line[1] == 1 else sys.stderr).write(format_line(line))
        sys.stdout.flush()
        sys.stderr.flush()


class LineFolder:
    """Collects lines for a moment, and merges identical ones. No rank's lines change order."""

    def __init__(self, emit: Callable[[list[OutputLine]], None]) -> None:
        self.emit = emit
        self.window = WINDOW_SECONDS
        self._lock = threading.Lock()
        self._emitting = threading.Lock()
        self._lines: list[OutputLine] = []
        self._positions: dict[tuple[str, int, str], list[int]] = {}
        self._latest: dict[tuple[str, int, int], int] = {}
        self._left_out = self._size = 0

    def add(self, line: OutputLine, *, may_wait: bool = False) -> None:
        label, stream, text, ranks = line
        if may_wait and len(self._lines) >= MAX_LINES // 2:
            self.flush()
        with self._lock:
            positions = self._positions.get((label, stream, text), [])
            after = max((self._latest.get((label, stream, rank), -1) for rank in ranks), default=-1)
            if positions and positions[-1] > after:
                position = positions[bisect.bisect(positions, after)]
                self._lines[position][3].extend(ranks)
            elif not may_wait and (len(self._lines) >= MAX_LINES or self._size > _MAX_CHARACTERS):
                self._left_out += 1
                return
            else:
                position, self._size = len(self._lines), self._size + len(text)
                self._positions.setdefault((label, stream, text), []).append(position)
                self._lines.append((label, stream, text, list(ranks)))
                if position == 0:
                    timer = threading.Timer(self.window, self.flush)
                    timer.daemon = True
                    timer.start()
            self._latest.update(((label, stream, rank), position) for rank in ranks)

    def flush(self) -> None:
        with self._emitting:
            with self._lock:
                lines, self._lines, self._positions, self._latest = self._lines, [], {}, {}
                left_out, self._left_out, self._size = self._left_out, 0, 0
            if left_out:
                lines.append(("output", 2, f"{left_out} more lines are only in the rank logs", []))
            if lines:
                self.emit(lines)


class OutputReader(threading.Thread):
    """Reads one output stream of a proc, until every process that can write to it is gone."""

    def __init__(
        self, source: IO[bytes], log: Path | None, folder: LineFolder, origin: tuple[str, int, int]
    ) -> None:
        super().__init__(name="output", daemon=True)
        self.streaming = True
        self._source = source
        self._log = log
        self._folder = folder
        self._origin = origin
        self.start()

    def run(self) -> None:
        unfinished = b""
        log = CappedLog(self._log) if self._log else None
        with self._source, contextlib.closing(log) if log else contextlib.nullcontext():
            while data := os.read(self._source.fileno(), 64 * 1024):
                if log:
                    log.write(data)
                *lines, unfinished = (unfinished + data).split(b"\n")
                # A progress bar redraws itself after a carriage return.
                unfinished = unfinished[unfinished.rfind(b"\r", 0, -1) + 1 :]
                if len(unfinished) > _MAX_LINE_BYTES:
                    lines, unfinished = [*lines, unfinished], b""
                self._forward(lines)
        self._forward([unfinished] if unfinished else [])

    def _forward(self, lines: list[bytes]) -> None:
        label, stream, rank = self._origin
        if self.streaming or not self._log:
            for line in lines:
                text = line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
                self._folder.add((label, stream, text, [rank]), may_wait=not self._log)
