"""Takes torch profiler traces of a worker's steps. A failure to trace never fails the run."""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from monarch_slurm import compat
from monarch_slurm.rundir import RunDir, replace_file
from monarch_slurm.rundir.profiles import NO_TRACE, ProfileRequest


class Tracer:
    """Traces the steps that the controller asks for. Use it only on the thread that trains."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._path = self._failure_path = Path()
        self._steps_left = 0
        self._answer: Callable[[None], None] | None = None
        self._profiler: torch.profiler.profile | None = None

    def order(
        self, rundir: RunDir, request: ProfileRequest, answer: Callable[[None], None]
    ) -> None:
        """Accept a request. `answer` is called when this rank is done, even if it has failed."""
        if self._rank in request.ranks:
            self._path = request.trace_of(self._rank, rundir)
            self._failure_path = request.failure_of(self._rank, rundir)
            self._steps_left, self._answer = request.steps, answer
        else:
            answer(None)

    @property
    def is_tracing(self) -> bool:
        return self._answer is not None

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        """Wrap one training step, which is traced if a request is waiting or under way."""
        if self._answer and not self._profiler:
            self._attempt(self._start)
        if not self._profiler:
            yield
            return
        try:
            # torch's own tools recognise a step by this name.
            with torch.profiler.record_function(f"ProfilerStep#{number}"):
                yield
        except BaseException:
            self.abandon(f"step {number} was not finished. Ask again.")
            raise
        self._steps_left -= 1
        if self._steps_left <= 0:
            self._attempt(self._write)

    def abandon(self, reason: str) -> None:
        """Give up the current request, if there is one, and record the reason for the user."""
        if not self._answer:
            return
        with contextlib.suppress(Exception):
            self._stop()
        with contextlib.suppress(OSError):
            print(f"{NO_TRACE}{reason}", file=sys.stderr, flush=True)
        with contextlib.suppress(OSError):
            replace_file(self._failure_path, reason.encode(errors="replace"), durable=False)
        self._reply()

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # about schedules, which are not used
                action()
        except Exception as error:
            self.abandon(" ".join(str(error).split()) or type(error).__name__)

    def _start(self) -> None:
        if compat.is_profiler_running():
            raise RuntimeError("the worker's own profiler is running")
        profiler = torch.profiler.profile()
        profiler.start()
        self._profiler = profiler

    def _stop(self) -> torch.profiler.profile | None:
        profiler, self._profiler = self._profiler, None
        if profiler:
            profiler.stop()
        return profiler

    def _write(self) -> None:
        profiler, aside = self._stop(), self._path.with_name(f".rank-{self._rank}.json")
        assert profiler
        try:
            aside.touch()  # raises if unwritable, whereas torch would only log that
            profiler.export_chrome_trace(str(aside))
            if not _is_whole(aside):
                raise OSError("the file came out incomplete. Is the disk full?")
            aside.replace(self._path)
        finally:
            aside.unlink(missing_ok=True)
        self._reply()

    def _reply(self) -> None:
        answer, self._answer = self._answer, None
        if answer:
            answer(None)


def _is_whole(trace: Path) -> bool:
    with trace.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - 8192, 0))
        end = file.read()
    return b'"traceName"' in end and end.rstrip().endswith(b"}")
