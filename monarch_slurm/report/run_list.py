"""Finds many runs, summarizes them with a single query to Slurm, and formats them for `list`."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from monarch_slurm.errors import InputError
from monarch_slurm.report.format import format_table
from monarch_slurm.run import liveness, waiting
from monarch_slurm.run.reconcile import reconcile
from monarch_slurm.run.state import FINAL_STATES, RunState
from monarch_slurm.run.status import AwaitedRun, QueueWait
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.logs import printable
from monarch_slurm.slurm.commands import QueueSnapshot

MAX_DEPTH = 6

_NOTE_CHARACTERS = 100


@dataclass(frozen=True)
class RunSummary:
    """One run as `list --json` shows it. Every field but `dir` is copied from its `Status`."""

    dir: str
    name: str
    state: str
    step: int = 0
    steps: int = 0
    loss: float | None = None
    validation_loss: float | None = None
    seconds_left: float | None = None
    goodput: float | None = None
    job_id: str | None = None
    requeues: int = 0
    waiting: QueueWait | None = None
    waiting_for: list[AwaitedRun] = field(default_factory=list)
    error: str | None = None


def find_runs(folders: Sequence[str]) -> list[RunDir]:
    """Search the folders for run directories, down to MAX_DEPTH levels."""
    seen: set[str] = set()

    def under(folder: Path, depth: int) -> Iterator[RunDir]:
        if (real := os.path.realpath(folder)) in seen:
            return
        seen.add(real)
        rundir = RunDir(folder)
        try:
            with os.scandir(folder) as entries:
                visible = (entry for entry in entries if not entry.name.startswith("."))
                children = sorted(entry.name for entry in visible if os.path.isdir(entry))
        except OSError:
            yield rundir  # It may be a run, and the list says that it cannot be read.
            return
        if rundir.journal.name in children and rundir.logs.name in children:
            yield rundir
        elif depth < MAX_DEPTH:
            for name in children:
                yield from under(folder / name, depth + 1)

    tops = [RunDir(folder).path for folder in folders]
    for top in tops:
        if not top.is_dir():
            raise InputError(f"{top} is not a folder. Give run directories, or folders of them.")
    return [rundir for top in tops for rundir in under(top, 0)]


def summarize_runs(rundirs: Sequence[RunDir]) -> list[RunSummary]:
    """Reconcile and summarize the runs, in order of launch. A damaged one is `unreadable`."""
    launched: dict[RunDir, float] = {}
    job_ids = []
    for rundir in rundirs:
        with contextlib.suppress(Exception):  # `_summarize` hits the same error and reports it.
            run_state = RunState.read_cached(rundir)
            run_state.save_cache(rundir)  # `_summarize` reads it again.
            launched[rundir] = run_state.launch.time if run_state.launch else 0
            awaited = map(RunState.read_cached, waiting.awaited_runs(rundir, run_state))
            for each in (run_state, *awaited):
                job_ids += [each.job_id] if each.job_id and not each.finished else []
    ask_slurm = partial(liveness.ask_slurm, queue=QueueSnapshot(job_ids))
    return [_summarize(r, ask_slurm) for r in sorted(rundirs, key=lambda r: launched.get(r, 0))]


def _summarize(rundir: RunDir, ask_slurm: liveness.AskSlurm) -> RunSummary:
    try:
        os.listdir(rundir.journal)
        if RunState.read_cached(rundir).launch is None:
            raise ValueError("its journal tells of no launch")
        known: dict[str, Any] = dict(vars(reconcile(rundir, ask_slurm=ask_slurm)), dir=str(rundir))
        run = RunSummary(**{each.name: known[each.name] for each in fields(RunSummary)})
        _cells(run)  # This raises now if a file held a value of the wrong type.
    except Exception as error:  # One damaged run must not hide the others.
        return RunSummary(str(rundir), rundir.path.name, "unreadable", error=str(error))
    return run


def table(runs: Sequence[RunSummary]) -> str:
    """Format the runs as the table that `list` prints."""
    header = ["RUN", "STATE", "STEP", "LOSS", "LEFT", "GOODPUT", "JOB", "NOTE"]
    return format_table(header, map(_cells, runs))


def _cells(run: RunSummary) -> list[str]:
    waits = ", ".join(f"{_shortened(other.dir)} ({other.state})" for other in run.waiting_for)
    note = f"{run.requeues} requeue(s)" if run.requeues else ""
    if run.waiting and run.waiting.reason:
        note = ", ".join(filter(None, [f"Slurm's reason is {run.waiting.reason}", note]))
    if error := _cause(run):
        error = error if len(error) <= _NOTE_CHARACTERS else error[: _NOTE_CHARACTERS - 3] + "..."
        is_over = run.state in (*FINAL_STATES, "unreadable")
        note = error if is_over else ", ".join(filter(None, [note, f"last failure: {error}"]))
    has_more = run.state != "completed" and run.seconds_left is not None
    cells = [
        _shortened(run.dir),
        run.state,
        f"{run.step}/{run.steps}" if run.steps else "-",
        "-" if run.loss is None else f"{run.loss:.4f}",
        _short_duration(run.seconds_left or 0) if has_more else "-",
        f"{run.goodput:.0%}" if run.step and run.goodput is not None else "-",
        run.job_id or "-",
        f"waits for {waits}" if waits else note,
    ]
    return [printable(cell).replace("\n", " ").replace("\r", " ") for cell in cells]


def _cause(run: RunSummary) -> str:
    """Return one line on why a run failed: the exception, if its error has a traceback."""
    error = run.error or ""
    if run.state == "failed":
        # The error may open by saying that the retries ran out. The failure behind it says more.
        failure = RunState.read_cached(RunDir(run.dir)).last_failure
        if failure and failure.detail and failure.detail in error:
            error = failure.detail
    lines = error.splitlines()
    if frames := [number for number, line in enumerate(lines) if line.startswith('  File "')]:
        lines = [line for line in lines[frames[-1] :] if line[:1].strip()] or lines
    return lines[0] if lines else ""


def _shortened(path: str) -> str:
    """Return a path relative to the working directory, if it lies inside it."""
    with contextlib.suppress(ValueError, OSError):
        path = str(Path(path).relative_to(Path.cwd()))
    return os.fsencode(path).decode(errors="replace")


def _short_duration(seconds: float) -> str:
    minutes, hours, days = int(seconds // 60), int(seconds // 3600), int(seconds // 86400)
    if days:
        return f"{days}d{hours % 24:02d}h"
    return f"{hours}h{minutes % 60:02d}m" if hours else f"{minutes}m{int(seconds % 60):02d}s"
