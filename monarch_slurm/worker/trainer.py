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
from monarch_slurm.parallel.communicator import PeerFailedError
from monarch_slurm.parallel.grad_sync import ReplicaGradSync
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
from monarch_slurm.worker.step_loop import StepLoop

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

    def __init__(self, engine: TrainEngine) -> None:
        self._state, self._comm = engine.state, engine.comm
        self._tensors = self._state.to_save(self._comm)
        self.stage = Stager(self._tensors)

    def capture(self) -> Tensors:
        if self._state.optimizer.replaces_tensors:
            self._tensors = self._state.to_save(self._comm)
            if not self.stage.follow(self._tensors):
                raise InputError(
                    "run.task: the optimizer's state has changed in shape since its first step, so "
                    "it cannot be saved. Choose an optimizer whose state is fixed."
                )
        return self._tensors

    def restore(self, reader: Reader) -> None:
        self._state.load(reader, self._comm.replica)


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
        self._engine = engine = worker.engine
        if orders.muster:
            assert isinstance(engine.grad_sync, ReplicaGradSync)
            comm = AbortableCommunicator(orders.muster, rank, engine.device)
            engine.grad_sync.connect(comm)
            register_replica(comm.layout.ranks_of(comm.replica)[0], comm.progress)
        self._audit = None
        if orders.is_audited:
            path, leader = (
                self._rundir.rank_log(rank, "audit"),
                engine.comm.layout.tensor_leader(rank),
            )
            self._audit = Audit(path, orders.generation, notes_samples=rank == leader)
        self._stepper: StepLoop | None = None
        self._tracer = Tracer(rank)
        self._was_traced = False
        stateful = _TrainerStateful(engine)
        self._stage = stateful.stage
        self._state = WorkerState(stateful, engine.comm.layout, rank, reports)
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
        if isinstance(self._engine.comm, AbortableCommunicator):
            self._engine.comm.close()
        self._state.close()
        vars(self).clear()  # the staging buffers are too large to wait for the garbage collector
        worker.turn.release()

    @endpoint
    def worker_info(self) -> WorkerInfo:
        worker, engine, holdings = self._worker, self._engine, None
        if worker.position and engine.comm.rank_in_replica == 0:
            holdings = ReplicaState(worker.position, worker.recent, engine.grad_sync.sync_pending)
        return WorkerInfo(os.getpid(), self._stage.size, worker.free_gpu_bytes, holdings)

    @endpoint
    def prepare_to_save(self, plan: SnapshotPlan | None) -> None:
        """Allocate the staging buffers. Without a plan, this generation keeps no snapshots."""
        savers = saving_replicas(self._recipe, self._engine.comm.layout.replicate)
        self._state.prepare_to_save(self._stage, self._engine.device, savers, plan)

    @endpoint
    @_while_in_quorum
    def restore(self, source: Path | Snapshot | None, position: Position) -> None:
        if source:
            self._state.restore(source)
        else:
            with in_step(1):
                self._engine.initialize()
        self._begin_at(position)
        if position.step:
            self._note_state("restored", position)
        if isinstance(source, Snapshot):
            # No rank may stage a new state while another still reads the old.
            self._engine.comm.vote(torch.zeros(1, device=self._engine.device)).item()

    @endpoint
    @_while_in_quorum
    def resume_from_peers(self, holdings: ReplicaState, joining: list[int]) -> None:
        """From the state that all replicas but those `joining` hold. These get a copy."""
        engine = self._engine
        assert isinstance(engine.grad_sync, ReplicaGradSync)
        engine.grad_sync.resume(joining, sync_pending=holdings.owes_sync)
        # A replica that is joining does not know the task's metrics, so another reports them.
        self._state.reporting_rank = engine.comm.layout.ranks_of(engine.comm.working[0])[0]
        if joining:
            self._compare()  # or a corrupt state would be copied, and then outvote the sound one
        copy_state_to_joiners(engine, joining)
        self._state.recent.extend(holdings.recent)
        self._begin_at(holdings.position)
        engine.grad_sync.synchronize()

    def _begin_at(self, position: Position) -> None:
        skipped = self._orders.skipped_steps
        self._stepper = StepLoop(
            self._engine, position, skipped, self._audit, self._state.report, self._tracer
        )

    @endpoint
    @_while_in_quorum
    def train(self, last_step: int) -> None:
        assert self._stepper
        before, every = self._stepper.steps_begun, self._recipe.recovery.compare_every
        self._stepper.train(last_step, self._state.staged)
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
        typical = self._stepper.take_typical_times() if self._stepper else None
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
            means, texts = self._engine.validate()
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
        engine = self._engine
        if not self._recipe.recovery.compare_every or len(engine.comm.working) == 1:
            return {}
        return compare_replicas(engine.state.common(), engine.comm, engine.device)

    def _note_state(self, kind: str, position: Position) -> None:
        if self._audit:
            self._audit.note_state(kind, position.step, self._engine.state.tensors().values())
