"""The actor that trains in each worker. It does what it is told, in the order it is told."""

import os
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, wraps
from pathlib import Path
from typing import Concatenate, ParamSpec

import torch

from monarch_slurm.actor import Actor, Port, current_rank, endpoint
from monarch_slurm.checkpoint import snapshots
from monarch_slurm.checkpoint.manifest import FileRecord, Position, find_damage
from monarch_slurm.checkpoint.saver import SaveAnswer, Saver, Staging, answer_for
from monarch_slurm.checkpoint.staging import Stage, StatePath
from monarch_slurm.checkpoint.vault import Snapshot
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.layout import savers_of
from monarch_slurm.report.traces import ProfileRequest
from monarch_slurm.rundir import RunDir
from monarch_slurm.stored import StoredRecipe
from monarch_slurm.train.agreement import compare_replicas
from monarch_slurm.train.audit import Audit
from monarch_slurm.train.compiled import keep_compiled
from monarch_slurm.train.flight_recorder import register_replica
from monarch_slurm.train.handover import hand_over
from monarch_slurm.train.profiling import Tracer
from monarch_slurm.train.quorum import Muster, Quorum
from monarch_slurm.train.reports import (
    Holdings,
    Introduction,
    OwnTimes,
    StepsDone,
    Validated,
    in_step,
)
from monarch_slurm.train.stepper import Stepper
from monarch_slurm.train.team import QuorumLostError
from monarch_slurm.train.traced import TracedStepper
from monarch_slurm.train.worker import Assignment, resident

P = ParamSpec("P")


@dataclass(frozen=True, kw_only=True)
class Orders:
    generation: int
    assignments: list[Assignment]
    """One for all, or one for each replica."""
    muster: Muster | None
    skipped_steps: frozenset[int]
    is_audited: bool


def _while_in_quorum(
    method: Callable[Concatenate["Trainer", P], None],
) -> Callable[Concatenate["Trainer", P], None]:
    """All ranks lose the quorum at the same point, and pass over the orders that follow it."""

    @wraps(method)
    def guarded(self: "Trainer", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not self._has_lost_quorum:
            try:
                method(self, *args, **kwargs)
            except QuorumLostError:
                self._has_lost_quorum = True

    return guarded


class Trainer(Actor):
    def __init__(
        self, stored: StoredRecipe, orders: Orders, reports: Port[StepsDone | Validated | None]
    ) -> None:
        self._recipe, self._orders, self._reports = stored.recipe, orders, reports
        self._rundir = RunDir(self._recipe.run.dir or "")
        self._rank = rank = current_rank().rank
        assignment = orders.assignments[rank // orders.assignments[0].layout.workers]
        self._worker = worker = resident(stored, assignment)
        worker.turn.acquire()
        if worker.spoiled_by:  # its state, and its replica's collectives, are not to be trusted
            raise RuntimeError(f"It had failed at the same time as another: {worker.spoiled_by}")
        worker.adopt_thread()
        self._learner = learner = worker.learner
        if orders.muster:
            learner.team = quorum = Quorum(orders.muster, rank, learner.device)
            register_replica(rank - quorum.place, quorum.progress)
        learner.stopwatch.restart()
        self._audit = None
        if orders.is_audited:
            self._audit = Audit(self._rundir.rank_log(rank, "audit"), orders.generation)
            if rank % learner.team.layout.tensor == 0:
                learner.note_read = self._audit.note_read
        self._stepper: Stepper | None = None
        self._tracer = Tracer(rank)
        self._was_traced = False
        self._saver: Saver | None = None
        self._stage = Stage(learner.state.to_save(learner.team))
        self._has_lost_quorum = False
        self._reporter = 0
        """A rank that is not joining, and so knows the task's metrics."""
        self._keeps_compiled = self._recipe.train.compile and rank == 0

    def __cleanup__(self, error: Exception | None) -> None:
        """The next generation may go on with this worker."""
        worker = self._worker
        self._tracer.abandon("the workers were restarted or regrouped first. Ask again.")
        try:
            if self._stepper and not error:
                worker.position = self._stepper.finish()
        except Exception as late:
            error = late
        worker.spoiled_by = repr(error) if error else None
        if isinstance(self._learner.team, Quorum):
            self._learner.team.close()
        if self._saver:
            self._saver.close()
        vars(self).clear()  # the staging buffers are too large to wait for the garbage collector
        worker.turn.release()

    @endpoint
    def introduce(self) -> Introduction:
        worker, outer, holdings = self._worker, self._learner.state.outer, None
        if worker.position and self._learner.team.place == 0:
            holdings = Holdings(worker.position, [*worker.recent], bool(outer and outer.is_owed))
        return Introduction(os.getpid(), self._stage.size, worker.free_gpu_bytes, holdings)

    @endpoint
    def prepare_to_save(self, plan: snapshots.SnapshotPlan | None) -> None:
        layout = self._learner.team.layout
        slots = snapshots.Slots(plan, self._rank, layout, self._stage) if plan else None
        writes = self._learner.team.replica < savers_of(self._recipe, layout.replicate)
        self._saver = Saver(self._stage, self._rank, self._learner.device, slots, writes=writes)

    @endpoint
    def verify(self, directory: Path, records: list[FileRecord]) -> str | None:
        """Check this rank's share of the files."""
        return find_damage(directory, records[self._rank :: self._learner.team.layout.workers])

    @endpoint
    def restore(self, directory: Path | None, position: Position) -> None:
        if directory is None:
            with in_step(1):
                self._learner.initialize()
        else:
            self._learner.state.load(directory, self._learner.team.replica)
        self._begin_at(position, [])

    @endpoint
    @_while_in_quorum
    def restore_snapshot(self, snapshot: Snapshot) -> None:
        team, first = self._learner.team, snapshot.first
        savers = savers_of(self._recipe, first.layout.replicate)
        fill = partial(
            snapshots.load, snapshot=snapshot, layout=team.layout, rank=self._rank, savers=savers
        )
        self._learner.state.restore(fill, team.replica % first.layout.replicate)
        self._begin_at(first.position, pickle.loads(first.reports))
        # No rank may stage a new state while another still reads the old.
        team.vote(torch.zeros(1, device=self._learner.device)).item()

    @endpoint
    @_while_in_quorum
    def go_on(self, holdings: Holdings, joining: list[int]) -> None:
        """From the state that all replicas but those `joining` hold. These get a copy."""
        learner = self._learner
        learner.discard_step()
        if outer := learner.state.outer:
            outer.is_owed = holdings.owes_sync
        learner.team.working = [n for n in learner.team.working if n not in joining]
        self._reporter = learner.team.working[0] * learner.team.layout.per_replica
        if joining:
            self._compare()  # or a corrupt state would be copied, and then outvote the sound one
        hand_over(learner, joining)
        self._begin_at(holdings.position, holdings.recent, is_restored=False)
        if outer:
            outer.synchronize(learner.team)

    def _begin_at(
        self, position: Position, recent: list[StepsDone | Validated], *, is_restored: bool = True
    ) -> None:
        self._worker.recent.clear()
        self._worker.recent.extend(recent)
        skipped = self._orders.skipped_steps
        self._stepper = TracedStepper(
            self._tracer, self._learner, position, skipped, self._audit, self._report
        )
        if position.step and is_restored:
            self._note_state("restored", position)

    @endpoint
    @_while_in_quorum
    def train(self, last_step: int) -> None:
        assert self._stepper and self._saver
        before, every = self._stepper.steps_begun, self._recipe.recovery.compare_every
        self._stepper.train(last_step, self._saver.wait_for_copy)
        if self._keeps_compiled:
            keep_compiled(self._rundir.compiled)
            self._keeps_compiled = False
        if every and last_step // every > before // every:
            self._settle()
            self._compare()

    @endpoint
    @_while_in_quorum
    def settle(self) -> None:
        """Report all steps, as no more are coming."""
        self._settle()

    def _settle(self) -> Position:
        assert self._stepper
        return self._stepper.settle()

    @endpoint
    def own_times(self) -> OwnTimes | None:
        """None if it was traced since the last call, which slows a rank."""
        typical = self._learner.stopwatch.take_typical()
        was_traced, self._was_traced = self._was_traced, self._tracer.is_tracing
        return None if was_traced else typical

    @endpoint(explicit_response_port=True)
    def profile(self, reply: Port[None], rundir: RunDir, request: ProfileRequest) -> None:
        """Trace the next steps. Replies once the trace is written, or given up."""
        self._tracer.order(rundir, request, reply.send)
        self._was_traced |= self._tracer.is_tracing

    @endpoint
    @_while_in_quorum
    def validate(self) -> None:
        assert self._stepper
        position, began = self._settle(), time.perf_counter()
        with in_step(position.step):
            means, texts = self._learner.validate()
        total = position.training_seconds + time.perf_counter() - began
        position = replace(position, validation_loss=means.get("loss"), training_seconds=total)
        self._stepper.position = position
        self._report(Validated(position, {f"validation/{n}": v for n, v in means.items()}, texts))

    def _report(self, report: StepsDone | Validated) -> None:
        self._worker.recent.append(report)
        if self._rank == self._reporter:
            self._reports.send(report)

    @endpoint(explicit_response_port=True)
    @_while_in_quorum
    def save(self, reply: Port[SaveAnswer], directory: Path) -> None:
        """Replies from the background, with the shard or with what went wrong."""
        assert self._saver
        outcome = partial(answer_for, (staging := self._prepare_staging()).position)
        writing = self._saver.save(directory, staging)
        writing.add_done_callback(lambda written: reply.send(outcome(written)))

    @endpoint(explicit_response_port=True)
    @_while_in_quorum
    def snapshot(self, reply: Port[float | str]) -> None:
        """Replies from the background, with what it cost or with what went wrong."""
        assert self._saver
        self._settle()
        began = time.thread_time()
        keeping = self._saver.snapshot(self._prepare_staging())
        cost = time.thread_time() - began
        keeping.add_done_callback(
            lambda kept: reply.send(str(kept.exception() or "") or cost + kept.result())
        )

    def _prepare_staging(self) -> Staging:
        position, learner = self._settle(), self._learner
        if learner.state.optimizer.replaces_tensors and not self._stage.follow(
            learner.state.to_save(learner.team)
        ):
            raise InputError(
                "run.task: the optimizer's state has changed in shape since its first step, so it "
                "cannot be saved. Choose an optimizer whose state is fixed."
            )
        self._note_state("staged", position)
        recent = pickle.dumps([*self._worker.recent] if self._rank == 0 else [])
        return Staging(position, recent, self._compare())

    def _compare(self) -> dict[StatePath, int]:
        learner = self._learner
        if not self._recipe.recovery.compare_every or len(learner.team.working) == 1:
            return {}
        return compare_replicas(learner.state.common(), learner.team, learner.device)

    def _note_state(self, kind: str, position: Position) -> None:
        if self._audit:
            self._audit.note_state(kind, position.step, self._learner.state.tensors().values())
