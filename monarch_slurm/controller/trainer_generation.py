"""A generation of the built-in trainer: start the workers, restore their state, and train."""

import contextlib
from dataclasses import asdict
from functools import partial

from monarch_slurm.actor import ProcMesh
from monarch_slurm.actor.network import serve_store
from monarch_slurm.checkpoint.snapshot_store import HostInventory
from monarch_slurm.controller.context import CannotTrainError
from monarch_slurm.controller.generation import Generation
from monarch_slurm.controller.monitors.stragglers import StragglerMonitor
from monarch_slurm.controller.snapshots import SnapshotInventory
from monarch_slurm.controller.step_scheduler import StepScheduler
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.recovery import policy
from monarch_slurm.recovery.observations import Halted, MeshDoesNotFit, Observation
from monarch_slurm.worker import agent_side
from monarch_slurm.worker.agent_side import HostWorkers
from monarch_slurm.worker.protocol import Assignment, GenerationConfig, ReplicaRendezvous
from monarch_slurm.worker.trainer import Trainer


class TrainerGeneration(Generation):
    """All workers share one process group, so a failure of any replaces them all."""

    _trainers: Trainer | None = None

    def _work(self) -> Observation:
        context = self._context
        self._update(refuses_bad_input=True)
        self._node_checks.require_unchanged_data()
        trainers = self._start_trainers(self._choose_device())
        scheduler = self._restore_and_begin(trainers)
        stragglers = StragglerMonitor(context, trainers, self.log)
        while True:
            stragglers.poll(self.view())
            if halted := self._advance(scheduler):
                return halted
            context.require_current()
            if self._is_whole() and not scheduler.is_saving:
                self._faults.inject_if_due(self.view())

    def _advance(self, scheduler: StepScheduler) -> Halted | None:
        return scheduler.advance(draining=self._is_draining)

    def _is_whole(self) -> bool:
        """Whether no replica is still rejoining."""
        return True

    def _release_workers(self, restart: policy.Restart | None) -> list[int]:
        # On a restart, the next generation kills the workers as it spawns, saving a round trip.
        return [] if restart else super()._release_workers(None)

    def _start_trainers(self, procs_per_node: int) -> Trainer:
        placed = policy.place_workers(self._context.recipe, self._node_pool, procs_per_node)
        if placed is None:
            raise CannotTrainError(MeshDoesNotFit(len(self._view.members)))
        dims, members = placed
        self._update(dims=dims, members=members)
        hosts, assignment = self._hosts(), self._assignment(dims, procs_per_node)
        summarize = partial(agent_side.summarize_with_inventory, self._context.generation)
        with self._pool.hub.batch():
            procs = self._spawn_procs(hosts, {"gpus": procs_per_node})
            trainers = self._spawn_trainers(procs, [assignment], None)
            self._summaries = self._pool.call_reduced(trainers.worker_info, summarize)
        return trainers

    def _assignment(self, dims: ParallelDims, procs_per_node: int) -> Assignment:
        # The store is new each time, so that no rank can read a stale address.
        self._store = serve_store(address := self._pool.hub.connection_info.address)
        return Assignment(
            layout=dims,
            shares=dims.data_parallel,
            device_type=self._view.device,
            workers_per_machine=procs_per_node if self._context.on_slurm else dims.workers,
            store=(address, self._store.port),
            free_gpu_bytes=self._pool.free_gpu_bytes,
        )

    def _spawn_trainers(
        self, procs: ProcMesh, assignments: list[Assignment], rendezvous: ReplicaRendezvous | None
    ) -> Trainer:
        context = self._context
        config = GenerationConfig(
            generation=context.generation,
            assignments=assignments,
            replica_rendezvous=rendezvous,
            skipped_steps=frozenset(context.state.skipped_steps),
            is_audited=self._faults.is_rehearsal,
        )
        with self._pool.held_by(context.generation):
            name = self._view.name
            self._trainers = procs.spawn(name, Trainer, context.stored, config, self._report_port)
        return self._trainers

    def _await_workers(self) -> tuple[list[HostWorkers], dict[int, HostInventory]]:
        """Wait for the workers to start. Return each member's summary and each host's snapshots."""
        workers, inventories = zip(*self._summaries.get(), strict=True)
        return list(workers), dict(zip(self._view.host_ids(), inventories, strict=True))

    def _restore_and_begin(self, trainers: Trainer) -> StepScheduler:
        context, pool = self._context, self._pool
        self._await_a_buddy()
        workers, known = self._await_workers()
        ready_at = self._clock.now()
        context.require_current()
        pool.note_free_gpu_bytes(min(host.free_gpu_bytes for host in workers))
        inventory, saved_step = SnapshotInventory(context, known), self._newest_saved_step()
        snapshot = inventory.newest_from(saved_step)
        plan = self._plan_snapshots(inventory, snapshot, [host.staged_bytes for host in workers])
        # The calls go out as one batch, unless one of them has to wait for an answer.
        with pool.hub.batch() if plan and snapshot else contextlib.nullcontext():
            start = self._restore(trainers, snapshot)
            inventory.keep_only(snapshot)
            if not plan:
                if start.source == "memory":
                    trainers.initialized.get()
                inventory.clear()
            scheduler = self._new_scheduler(context.recipe, trainers, start, plan, saved_step)
            restored = None if start.source == "peer" else trainers.initialized
            if not self._is_draining:
                scheduler.grant_ahead()
        if restored:
            restored.get()
        scheduler.note_sign_of_life()
        self._scheduler = scheduler
        self._update(is_working=True)
        assert self._view.dims
        self._report_start(
            [host.pids for host in workers],
            step=start.position.step,
            training_seconds=start.position.training_seconds,
            source=start.source,
            checkpoint=start.checkpoint,
            connect_seconds=agent_side.time_to_connect(workers),
            restore_seconds=self._clock.now() - ready_at,
            replicas=list(self._view.replicas),
            **asdict(self._view.dims),
        )
        return scheduler
