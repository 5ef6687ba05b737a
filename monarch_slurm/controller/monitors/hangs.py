"""Decides when a generation hangs, and which rank is the cause."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace

from monarch_slurm.actor import (
    RELAY_PROC,
    ActorError,
    Future,
    ProcId,
    SupervisionError,
    current_runtime,
    run_on_procs,
)
from monarch_slurm.actor.debugging import (
    any_actor_paused,
    collect_stacks,
    describe_stacks,
    stopped_procs,
)
from monarch_slurm.actor.host import format_ranks
from monarch_slurm.controller.context import ControllerContext
from monarch_slurm.controller.generation import Generation
from monarch_slurm.controller.monitors.collectives import Culprits, find_culprits, tabulate
from monarch_slurm.rundir import events
from monarch_slurm.worker.flight_recorder import RankProgress, read_progress, write_dumps

UNMEASURED_SECONDS = 600
"""For what has not been timed yet: a job's first start, first step, validation or save."""
LEAST_SECONDS = 30
LONGEST_SECONDS = 3600
"""How far the limit grows while a supposed hang recurs."""
_GROWTH = 4
_PASSING_SECONDS = 60
"""How long a grown limit stays after the step of the last hang, which is not known exactly."""
_FACTOR = 10
_LOOK_SECONDS = 1
_HOSTS_A_SECOND = 256
_ANSWER_SECONDS = 3
_DUMP_SECONDS = 10


class HangMonitor:
    def __init__(
        self,
        setting: ControllerContext,
        generation: Generation,
        would_hang_end_run: Callable[[], bool],
    ) -> None:
        self._setting = setting
        self._generation = generation
        self._would_hang_end_run = would_hang_end_run
        self._passed_last_hang_at = math.inf
        self._paused_at = -math.inf
        self._looked_at = time.monotonic()
        self._looking: Future[list[list[ProcId]]] | None = None
        self._stopped: set[int] = set()

    def check(self) -> events.Failed | None:
        generation, now = self._generation, time.monotonic()
        if any_actor_paused():
            self._paused_at = now
        silence, limit = self._silence_and_limit()
        if frozen := self._frozen_ranks(silence):
            self._keep_stacks()
            return self._verdict(
                silence, Culprits(frozen, "is frozen: the kernel shows it as stopped")
            )
        saving = generation.leases.save_age if generation.leases else 0
        save_limit = self._grown(max(UNMEASURED_SECONDS, self._save_allowance()))
        if self._is_overdue(saving, save_limit):
            detail = f"A save has taken {saving:.0f} s. All stacks: {self._keep_stacks()}"
            return events.Failed(cause="hang", step=generation.step, detail=detail, waited=saving)
        if self._is_near_last_hang():
            limit = self._grown(limit)
        # If a node has fallen silent, its loss will be the better diagnosis.
        if not self._is_overdue(silence, limit) or self._setting.hub.overdue() & {
            *generation.members
        }:
            return None
        hang = replace(self._diagnose(silence), waited=silence)
        # After so long a wait, one more try with a longer limit is enough.
        return replace(hang, signature="hang") if silence >= LONGEST_SECONDS / 2 else hang

    def _is_overdue(self, seconds: float, limit: float) -> bool:
        """A limit that was only estimated never ends the run: its last try gets the longest."""
        seconds = min(seconds, time.monotonic() - self._paused_at)
        if seconds < limit:
            return False
        is_chosen = self._setting.stored.recipe.recovery.hang_timeout is not None
        return is_chosen or seconds >= LONGEST_SECONDS or not self._would_hang_end_run()

    def _grown(self, limit: float) -> float:
        """The limit for work that was once taken for a hang, and may only be slow."""
        if hang := self._setting.known.last_hang:
            return max(limit, min(_GROWTH * hang.waited, max(LONGEST_SECONDS, _GROWTH * limit)))
        return limit

    def _is_near_last_hang(self) -> bool:
        hang, leases = self._setting.known.last_hang, self._generation.leases
        if not (hang and leases and leases.position.step > hang.step):
            return True
        self._passed_last_hang_at = min(self._passed_last_hang_at, leases.heard_at)
        return leases.heard_at - self._passed_last_hang_at < _PASSING_SECONDS

    def _diagnose(self, silence: float) -> events.Failed:
        generation = self._generation
        stacks, progress = self._keep_stacks(), self._read_progress()
        kept = f"Flight recorder: {self._keep_flight_recorder(progress)} All stacks: {stacks}"
        if self._regroup_limit():  # no rank is named, so that all restart
            detail = f"The replicas have not regrouped in {silence:.0f} s. {kept}"
            return events.Failed(
                cause="hang", step=generation.step, detail=detail, unnoticed=silence
            )
        advice = "If such a pause is normal, raise recovery.hang_timeout."
        if culprits := find_culprits(progress, lambda rank: generation.place_of(rank)[0]):
            if culprits.is_program_error:
                advice = "All ranks must call the same collectives in the same order."
            return self._verdict(silence, culprits, f" {advice} {kept}")
        detail = f"The whole job has stalled for {silence:.0f} s, and no rank stands out. "
        detail += f"{advice} {kept}"
        return events.Failed(cause="hang", step=generation.step, detail=detail, unnoticed=silence)

    def _regroup_limit(self) -> float | None:
        leases = self._generation.leases
        has_stepped = leases and leases.position.step > leases.first_step
        return None if has_stepped else self._generation.regroup_seconds

    def _silence_and_limit(self) -> tuple[float, float]:
        generation, known = self._generation, self._setting.known
        chosen = self._setting.stored.recipe.recovery.hang_timeout
        if (silence := generation.unled_silence()) is not None:
            return silence, chosen or math.inf
        leases = generation.leases
        silence = time.monotonic() - (leases.heard_at if leases else generation.began)
        if leases is None or leases.position.step == leases.first_step:
            starting = known.start_seconds.get(len(generation.members))
            limit = max(_FACTOR * starting, 4 * LEAST_SECONDS) if starting else UNMEASURED_SECONDS
            limit = self._regroup_limit() or max(limit, chosen or 0)
            if generation.reads_checkpoint:
                limit += max(UNMEASURED_SECONDS, self._save_allowance())
        else:
            pause = leases.longest_pause or leases.first_step_seconds
            least = UNMEASURED_SECONDS if generation.has_unknown_pauses else LEAST_SECONDS
            limit = chosen or max(least, _FACTOR * pause)
        if leases and leases.is_validating:
            limit += 3 * (leases.longest_validation or UNMEASURED_SECONDS)
        if leases and leases.profiling.is_on:
            limit += UNMEASURED_SECONDS
        if leases and leases.save_age:
            limit += self._save_allowance()
        return silence, limit

    def _save_allowance(self) -> float:
        return 3 * max(self._setting.known.save_seconds, default=UNMEASURED_SECONDS)

    def _frozen_ranks(self, silence: float) -> list[int]:
        """Those that the agents found stopped twice in a row. They need no deadline."""
        generation, now = self._generation, time.monotonic()
        if self._looking and self._looking.done():
            looked, self._looking, before = self._looking, None, self._stopped
            stopped = set() if looked.exception() else set().union(*looked.get())
            procs = generation.procs.proc_ids if generation.procs else []
            self._stopped = {rank for rank, proc in enumerate(procs) if proc in stopped}
            return sorted(before & self._stopped)
        pause = generation.leases.longest_pause if generation.leases else 0
        period = max(_LOOK_SECONDS, len(generation.members) / _HOSTS_A_SECOND)
        is_due = now - self._looked_at > max(period, min(silence / 10, 10))
        if silence < max(2 * pause, period):
            self._stopped = set()
        elif is_due and not self._looking and generation.procs:
            relays = [(host, RELAY_PROC) for host in current_runtime().hosts]
            self._looking, self._looked_at = run_on_procs(relays, stopped_procs), now
        return []

    def _keep_stacks(self) -> str:
        path = self._setting.rundir.logs / f"stacks-{self._generation.name}.txt"
        with contextlib.suppress(OSError):
            path.write_text(describe_stacks(collect_stacks(current_runtime().hosts)))
        return f"logs/{path.name}"

    def _read_progress(self) -> dict[int, RankProgress | None]:
        """None for a rank that does not answer in time. One that has died is left out."""
        procs = self._generation.procs
        asked = [run_on_procs([proc], read_progress) for proc in procs.proc_ids] if procs else []
        deadline = time.monotonic() + _ANSWER_SECONDS
        progress: dict[int, RankProgress | None] = {}
        for rank, answer in enumerate(asked):
            with contextlib.suppress(SupervisionError, ActorError):
                is_ready = answer.wait(max(deadline - time.monotonic(), 0))
                progress[rank] = answer.get()[0] if is_ready else None
        return progress

    def _keep_flight_recorder(self, progress: dict[int, RankProgress | None]) -> str:
        """Apart from the reading, so that a slow file system makes no rank seem to be silent."""
        folder = self._setting.rundir.logs / f"flight-recorder-{self._generation.name}"
        with contextlib.suppress(OSError):
            folder.mkdir(exist_ok=True)
            (folder / "collectives.tsv").write_text(tabulate(progress))
        procs = self._generation.procs.proc_ids if self._generation.procs else []
        answering = [rank for rank, found in progress.items() if found]
        writing = [run_on_procs([procs[rank]], write_dumps, folder, rank) for rank in answering]
        deadline = time.monotonic() + _DUMP_SECONDS
        for written in writing:
            written.wait(max(deadline - time.monotonic(), 0))
        return f"logs/{folder.name}/"

    def _verdict(self, silence: float, culprits: Culprits, advice: str = "") -> events.Failed:
        first, *rest = culprits.ranks
        node, host = self._generation.place_of(first)
        others = f" (as well as {format_ranks('rank', rest)})" if rest else ""
        return events.Failed(
            cause="hang",
            step=self._generation.step,
            detail=f"No progress for {silence:.0f} s. "
            f"Rank {first} on {host}{others} {culprits.finding}.{advice}",
            rank=first,
            host=host,
            node=None if culprits.is_program_error else node,  # None earns no strike
            signature="mismatched collectives" if culprits.is_program_error else None,
            unnoticed=silence,
        )
