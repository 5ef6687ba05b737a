"""The actor that trains in each worker. It does what it is told, in the order it is told."""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Concatenate, ParamSpec

import torch

from monarch_slurm.actor import Port, current_rank, endpoint
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.snapshot_store import Snapshot
from monarch_slurm.checkpoint.snapshots import SnapshotPlan
from monarch_slurm.checkpoint.staging import Stager, StatePath, Tensors
from monarch_slurm.checkpoint.storage import Reader
from monarch_slurm.errors import InputError
from monarch_slurm.parallel.grad_sync import PeerFailedError
from monarch_slurm.parallel.parallelize import save_compile_cache
from monarch_slurm.recipe.parallel_dims import saving_replicas
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.profiles import ProfileRequest
from monarch_slurm.train.step import TrainEngine
from monarch_slurm.worker.flight_recorder import register_replica
from monarch_slurm.worker.integrity import Audit, compare_replicas
from monarch_slurm.worker.process import get_worker_process
from monarch_slurm.worker.profiling import Tracer
from monarch_slurm.worker.protocol import (
    GenerationConfig,
    RankTimes,
    ReplicaState,
    Report,
    SaveResult,
    SnapshotResult,
    Validated,
    WorkerActor,
    WorkerInfo,
    in_step,
)
from monarch_slurm.worker.replica_sync import AbortableCommunicator, copy_state_to_joiners
from monarch_slurm.worker.state import WorkerState
from monarch_slurm.worker.step_loop import StepLoop, TracedStepLoop

P = ParamSpec("P")


def _while_in_quorum(
    method: Callable[Concatenate["Trainer", P], None],
) -> Callable[Concatenate["Trainer", P], None]:
    """All ranks lose the quorum at the same point, and pass over the orders that follow it."""

    @wraps(method)
    def guarded(self: "Trainer", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if not self._has_lost_quorum:
            try:
                method(self, *args, **kwargs)
            except PeerFailedError:
                self._has_lost_quorum = True

    return guarded


class _TrainerStateful:
    """The engine's state, as one rank of one generation saves and restores it."""

    def __init__(self, learner: TrainEngine) -> None:
        self._state, self._team = learner.state, learner.team
        self._tensors = self._state.to_save(self._team)
        self.stage = Stager(self._tensors)

    def capture(self) -> Tensors:
        if self._state.optimizer.replaces_tensors:
            self._tensors = self._state.to_save(self._team)
            if not self.stage.follow(self._tensors):
                raise InputError(
                    "run.task: the optimizer's state has changed in shape since its first step, so "
                    "it cannot be saved. Choose an optimizer whose state is fixed."
                )
        return self._tensors

    def restore(self, reader: Reader) -> None:
        self._state.load(reader, self._team.replica)


class Trainer(WorkerActor):
    """The built-in trainer in one worker, for one generation."""

    def __init__(
        self, stored: StoredRecipe, orders: GenerationConfig, reports: Port[Report | None]
    ) -> None:
        self._recipe, self._orders = stored.recipe, orders
        self._rundir = RunDir(self._recipe.run.dir or "")
        self._rank = rank = current_rank().rank
        assignment = orders.assignments[rank // orders.assignments[0].layout.workers]
        self._worker = worker = get_worker_process(stored, assignment)
        worker.turn.acquire()
        if worker.spoiled_by:  # its state, and its replica's collectives, are not to be trusted
            raise RuntimeError(f"It had failed at the same time as another: {worker.spoiled_by}")
        worker.adopt_thread()
        self._learner = learner = worker.learner
        if orders.muster:
            learner.team = quorum = AbortableCommunicator(orders.muster, rank, learner.device)
            register_replica(rank - quorum.place, quorum.progress)
        learner.stopwatch.restart()
        self._audit = None
        if orders.is_audited:
            self._audit = Audit(self._rundir.rank_log(rank, "audit"), orders.generation)
            if rank % learner.team.layout.tensor == 0:
                learner.note_read = self._audit.note_read
        self._stepper: StepLoop | None = None
        self._tracer = Tracer(rank)
        self._was_traced = False
        stateful = _TrainerStateful(learner)
        self._stage = stateful.stage
        self._state = WorkerState(stateful, learner.team.layout, rank, reports)
        self._has_lost_quorum = False
        self._keeps_compiled = self._recipe.train.compile and rank == 0

    def __cleanup__(self, error: Exception | None) -> None:
        """The next generation may go on with this worker."""
        worker = self._worker
        self._tracer.abandon("the workers were restarted or regrouped first. Ask again.")
        try:
            if self._stepper and not error:
                worker.position = self._stepper.finish()
                worker.recent = [*self._state.recent]
        except Exception as late:
            error = late
        worker.spoiled_by = repr(error) if error else None
        if isinstance(self._learner.team, AbortableCommunicator):
            self._learner.team.close()
        self._state.close()
        vars(self).clear()  # the staging buffers are too large to wait for the garbage collector
        worker.turn.release()

    @endpoint
    def worker_info(self) -> WorkerInfo:
        worker, outer, holdings = self._worker, self._learner.state.outer, None
        if worker.position and self._learner.team.place == 0:
            holdings = ReplicaState(
                worker.position, worker.recent, bool(outer and outer.sync_pending)
            )
        return WorkerInfo(os.getpid(), self._stage.size, worker.free_gpu_bytes, holdings)

    @endpoint
    def prepare_to_save(self, plan: SnapshotPlan | None) -> None:
        """Allocate the staging buffers. Without a plan, this generation keeps no snapshots."""
        savers = saving_replicas(self._recipe, self._learner.team.layout.replicate)
        self._state.prepare_to_save(self._stage, self._learner.device, savers, plan)

    @endpoint
    @_while_in_quorum
    def restore(self, source: Path | Snapshot | None, position: Position) -> None:
        if source:
            self._state.restore(source)
        else:
            with in_step(1):
                self._learner.initialize()
        self._begin_at(position)
        if position.step:
            self._note_state("restored", position)
        if isinstance(source, Snapshot):
            # No rank may stage a new state while another still reads the old.
            self._learner.team.vote(torch.zeros(1, device=self._learner.device)).item()

    @endpoint
    @_while_in_quorum
    def resume_from_peers(self, holdings: ReplicaState, joining: list[int]) -> None:
        """From the state that all replicas but those `joining` hold. These get a copy."""
        learner = self._learner
        learner.discard_step()
        if outer := learner.state.outer:
            outer.sync_pending = holdings.owes_sync
        learner.team.working = [n for n in learner.team.working if n not in joining]
        # A replica that is joining does not know the task's metrics, so another reports them.
        self._state.reporting_rank = learner.team.layout.ranks_of(learner.team.working[0])[0]
        if joining:
            self._compare()  # or a corrupt state would be copied, and then outvote the sound one
        copy_state_to_joiners(learner, joining)
        self._state.recent.extend(holdings.recent)
        self._begin_at(holdings.position)
        if outer:
            outer.synchronize(learner.team)

    def _begin_at(self, position: Position) -> None:
        skipped = self._orders.skipped_steps
        self._stepper = TracedStepLoop(
            self._tracer, self._learner, position, skipped, self._audit, self._state.report
        )

    @endpoint
    @_while_in_quorum
    def train(self, last_step: int) -> None:
        assert self._stepper
        before, every = self._stepper.steps_begun, self._recipe.recovery.compare_every
        self._stepper.train(last_step, self._state.wait_for_copy)
        if self._keeps_compiled:
            save_compile_cache(self._rundir.compiled)
            self._keeps_compiled = False
        if every and last_step // every > before // every:
            self._settle()
            self._compare()

    @endpoint
    @_while_in_quorum
    def flush(self) -> None:
        self._settle()

    def _settle(self) -> Position:
        assert self._stepper
        return self._stepper.settle()

    @endpoint
    def rank_times(self) -> RankTimes | None:
        """None if it was traced since the last call, which slows a rank."""
        typical = self._learner.stopwatch.take_typical()
        was_traced, self._was_traced = self._was_traced, self._tracer.is_tracing
        return None if was_traced else typical

    @endpoint(explicit_response_port=True)
    def profile(self, reply: Port[None], rundir: RunDir, request: ProfileRequest) -> None:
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
        self._state.report(
            Validated(position, {f"validation/{n}": v for n, v in means.items()}, texts)
        )

    @endpoint(explicit_response_port=True)
    @_while_in_quorum
    def save(self, reply: Port[SaveResult], directory: Path) -> None:
        position = self._settle()
        self._note_state("staged", position)
        self._state.save(reply, directory, position, self._compare())

    @endpoint(explicit_response_port=True)
    @_while_in_quorum
    def snapshot(self, reply: Port[SnapshotResult]) -> None:
        """Keep the state in memory while training goes on, and reply once the buddy has it too."""
        position = self._settle()
        began = time.thread_time()
        self._note_state("staged", position)
        self._state.snapshot(reply, position, self._compare(), began)

    def _compare(self) -> dict[StatePath, int]:
        learner = self._learner
        if not self._recipe.recovery.compare_every or len(learner.team.working) == 1:
            return {}
        return compare_replicas(learner.state.common(), learner.team, learner.device)

    def _note_state(self, kind: str, position: Position) -> None:
        if self._audit:
            self._audit.note_state(kind, position.step, self._learner.state.tensors().values())
