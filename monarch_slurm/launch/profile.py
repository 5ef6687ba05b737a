"""Asks a running job for profiler traces, and waits for them."""

import contextlib
import itertools
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from monarch_slurm.errors import InputError
from monarch_slurm.run.liveness import owner_is_alive
from monarch_slurm.run.state import RunState, log_of_rank
from monarch_slurm.rundir import RunDir, events, exists_uncached
from monarch_slurm.rundir.logs import printable
from monarch_slurm.rundir.profiles import ProfileRequest, ProfileSlot

MAX_STEPS = 100
"""The limit exists because a worker keeps a trace in memory until it is complete."""
MAX_RANKS = 64
_TAKING_SECONDS = 90
_LATE_SECONDS = 5
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Profile:
    """The traces that were written, and a message for each rank that wrote none."""

    traces: list[Path]
    problems: list[str]


def take_profile(rundir: RunDir, steps: int, rank_words: Sequence[str]) -> Profile:
    """Have the chosen ranks trace their next `steps` steps, and wait for the files."""
    if not 1 <= steps <= MAX_STEPS:
        raise InputError(f"--steps must be from 1 to {MAX_STEPS}, not {steps}.")
    run_state = RunState.read_cached(rundir)
    generation = _training_generation(rundir, run_state)
    ranks = parse_ranks(rank_words, sum(map(len, generation.pids)))
    slot = ProfileSlot(rundir, generation.generation)
    if slot.is_open():
        raise InputError(f"A profile is being taken already. Its traces go to {rundir.profiles}.")
    folder = _new_folder(rundir)
    request = ProfileRequest(folder.name, steps, ranks)
    try:
        slot.ask(request)
        return _TraceWait(rundir, generation, request, slot).for_traces()
    finally:
        slot.withdraw()
        if not slot.is_open():  # after Ctrl-C, the workers may still be about to write there
            with contextlib.suppress(OSError):
                folder.rmdir()  # only if it is empty


def parse_ranks(words: Sequence[str], workers: int) -> list[int]:
    """Read the words of `--ranks`, such as `0,8-11` or `all`."""
    ranks: set[int] = set()
    for word in " ".join(words).replace(",", " ").lower().split() or [""]:
        span = f"0-{workers - 1}" if word == "all" else word
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", span)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if first > last:
            raise InputError(f"--ranks takes `all`, or numbers and ranges as 0,8-11, not {word!r}.")
        if last >= workers:
            raise InputError(f"--ranks: there is no rank {last}. The run has 0 to {workers - 1}.")
        ranks.update(range(first, last + 1))
    if len(ranks) > MAX_RANKS:
        raise InputError(f"--ranks: choose at most {MAX_RANKS} ranks, not {len(ranks)}.")
    return sorted(ranks)


def _training_generation(rundir: RunDir, run_state: RunState) -> events.GenerationStarted:
    generation = run_state.generation
    if generation is None or not owner_is_alive(rundir, run_state):
        state = "silent" if generation else run_state.state
        raise InputError(f"The run is not training now: it is {state}. Profile it while it runs.")
    if generation.guest == "program":
        raise InputError("A program has no steps to profile. Use torch.profiler in its actors.")
    if generation.guest == "script" and not run_state.steps:
        raise InputError(
            "The script is not in a `Loop`, so its steps are unknown. "
            "If it has one, wait until it gets there. Otherwise use torch.profiler in the script."
        )
    return generation


def _new_folder(rundir: RunDir) -> Path:
    rundir.profiles.mkdir(exist_ok=True)
    moment = time.strftime("%Y%m%d-%H%M%S")
    for number in itertools.count(1):
        folder = rundir.profiles / (moment if number == 1 else f"{moment}-{number}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


@dataclass
class _TraceWait:
    rundir: RunDir
    generation: events.GenerationStarted
    request: ProfileRequest
    slot: ProfileSlot
    reasons: dict[int, str] = field(default_factory=dict)

    def for_traces(self) -> Profile:
        began, ending = time.monotonic(), None
        while self._is_any_rank_missing() and self.slot.is_open():
            if ending := self._why_no_more(began):
                break
            time.sleep(_POLL_SECONDS)
        # On a shared file system, files that another node wrote may appear late.
        deadline = time.monotonic() + _LATE_SECONDS
        while self._is_any_rank_missing() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if ending:  # the controller normally closes the slot, but it may be gone
            self.slot.close()
        traces, problems = [], []
        for rank in self.request.ranks:
            if exists_uncached(trace := self.request.trace_of(rank, self.rundir)):
                traces.append(trace)
            else:
                log = log_of_rank(self.rundir, self.generation, rank)
                reason = self.reasons.get(rank) or ending or f"see {log}"
                problems.append(f"Rank {rank} wrote no trace: {reason}")
        return Profile(traces, problems)

    def _is_any_rank_missing(self) -> bool:
        """Collect the ranks' reasons. True if some rank has left neither a trace nor a reason."""
        for rank in self.request.ranks:
            if exists_uncached(failure := self.request.failure_of(rank, self.rundir)):
                self.reasons[rank] = printable(failure.read_text("utf-8"))
                failure.unlink()
        awaited = (rank for rank in self.request.ranks if rank not in self.reasons)
        return not all(exists_uncached(self.request.trace_of(r, self.rundir)) for r in awaited)

    def _why_no_more(self, began: float) -> str | None:
        """The reason why no more traces will come, or None if they still may."""
        run_state = RunState.read_cached(self.rundir)
        if run_state.finished:
            return f"the run ended first, as {run_state.state}."
        current = run_state.generation
        if not current or current.generation != self.generation.generation:
            return "the workers were restarted or regrouped first. Ask again."
        if not owner_is_alive(self.rundir, run_state):
            return "the run has fallen silent."
        if time.monotonic() - began > _TAKING_SECONDS and self.slot.is_waiting():
            return (
                f"the request was not taken in {_TAKING_SECONDS} s. The run has no steps left, "
                "or is not in its loop."
            )
        return None
