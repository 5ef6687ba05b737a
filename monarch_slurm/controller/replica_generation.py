"""A generation whose replicas have separate processes, so that healthy ones outlast a failure."""

from dataclasses import replace

from monarch_slurm.actor import run_on_procs
from monarch_slurm.actor.network import serve_store
from monarch_slurm.checkpoint.snapshot_store import HostInventory, Snapshot
from monarch_slurm.controller.context import CannotTrainError
from monarch_slurm.controller.generation import Generation, StartingState, by_host
from monarch_slurm.controller.monitors.failures import is_node_innocent
from monarch_slurm.controller.step_scheduler import StepScheduler
from monarch_slurm.controller.trainer_generation import TrainerGeneration
from monarch_slurm.controller.worker_pool import ReplicaPool
from monarch_slurm.recipe.parallel_dims import plan_layout
from monarch_slurm.recovery import policy
from monarch_slurm.recovery.node_pool import NodePool
from monarch_slurm.recovery.observations import Halted, MeshDoesNotFit, Observation
from monarch_slurm.rundir import events
from monarch_slurm.worker import replica_sync
from monarch_slurm.worker.agent_side import HostWorkers, summarize_workers
from monarch_slurm.worker.protocol import ReplicaRendezvous, Validated, WorkerActor
from monarch_slurm.worker.trainer import Trainer

_REQUEST_SECONDS = 0.5


class ReplicaGeneration(TrainerGeneration):
    """Starts missing replicas in the background, and pauses when one can join or must leave."""

    _replicas: ReplicaPool
    _away: frozenset[int] = frozenset()
    """The replicas that a user has asked to leave the run for now."""
    _away_read_at = float("-inf")

    def needs_node(self, node: int, has_failures: bool) -> bool:
        return node in self._view.members or node in self._node_pool.members

    def note_failure(self, failure: events.Failed) -> events.Failed:
        if not self._view.replicas or (failure.rank is None and failure.cause != "node_lost"):
            return failure
        number = None if failure.rank is None else self._view.replica_of(failure.rank)
        if number is not None:
            self._replicas.note_failure(number)
        return replace(failure, replica=number, healthy_replicas=self._replicas.healthy_count())

    def note_event(self, event: Observation, node_pool: NodePool) -> None:
        super().note_event(event, node_pool)
        if isinstance(event, events.TrainingResumed):
            self._replicas.note_first_step()
        has_new_members = isinstance(event, events.NodeReturned | events.ReplicaNotStarted)
        if has_new_members and self._context.recipe.min_live_replicas:
            self._node_pool = node_pool

    def end(self, restart: policy.Restart | None) -> list[int]:
        stuck = super().end(restart)
        if restart and restart.keeps_replicas and self._trainers:
            # Stop the trainers only now that every rank has received the same calls. There is no
            # timeout, as an interrupted step would damage the state that the next Trainer reuses.
            self._trainers.stop(timeout=None)
        return stuck

    def _release_workers(self, restart: policy.Restart | None) -> list[int]:
        if restart and restart.keeps_replicas and self._pool.replicas:
            self._pool.replicas.keep_only([*self._view.members, *self._node_pool.members], set())
            return []
        return Generation._release_workers(self, restart)

    def _start_trainers(self, procs_per_node: int) -> Trainer:
        context, recipe = self._context, self._context.recipe
        self._whole = plan_layout(recipe, self._node_pool.wanted, procs_per_node)
        self._limits = policy.Limits.of(recipe)
        self._read_requests()
        with self._pool.held_by(context.generation):
            replicas = self._replicas = self._kept_or_new(procs_per_node)
            if not policy.has_enough_replicas(len(replicas.training), self._limits):
                raise CannotTrainError(MeshDoesNotFit(len(self._view.members)))
            training, procs = replicas.in_order(), replicas.as_mesh()
            dims = replace(self._whole, replicate=len(training))
            self._update(
                dims=dims,
                procs=procs,
                procs_per_member=procs.size("gpus"),
                members=[node for replica in training for node in replica.nodes],
                replicas=[replica.number for replica in training],
            )
        self._vote_store = serve_store(address := self._pool.hub.connection_info.address)
        store, timeout = (address, self._vote_store.port), recipe.recovery.heartbeat_timeout
        rendezvous = ReplicaRendezvous(context.generation, dims, store, timeout)
        trainers = self._spawn_trainers(procs, [r.assignment for r in training], rendezvous)
        if self._view.regroup_seconds is not None:
            self._settle_last_vote()
        self._worker_infos = trainers.worker_info.call()
        return trainers

    def _kept_or_new(self, procs_per_node: int) -> ReplicaPool:
        """Reuse the replicas that the policy kept, unless too many have been lost since then."""
        context, nodes = self._context, self._node_pool.members
        if kept := self._pool.replicas:
            kept.keep_only(nodes, self._away)
            if policy.has_enough_replicas(kept.healthy_count(), self._limits):
                kept.admit_ready()
                measured = max(context.timeouts.regroup, 10 * kept.longest_pause)
                self._update(regroup_seconds=context.recipe.recovery.hang_timeout or measured)
                return kept
            kept.dismiss_all()
        assignment = self._assignment(self._whole, procs_per_node)
        new = ReplicaPool(self._pool.hub, self._clock, procs_per_node, assignment)
        self._update(placed_at=self._clock.now())
        self._pool.replicas = new
        new.start_training(self._view.members, self._away)
        return new

    def _settle_last_vote(self) -> None:
        """If the failure let only some ranks see the last vote's result, give it to the others."""
        procs, generation = self._view.proc_ids(), self._context.generation
        counts = run_on_procs(procs, replica_sync.halt_votes, generation).get()
        latest = None
        if min(counts) != max(counts):
            furthest = procs[counts.index(max(counts))]
            latest = self._pool.ask_worker(furthest, replica_sync.last_vote).get()
        run_on_procs(procs, replica_sync.settle_votes, generation, latest)

    def _await_workers(self) -> tuple[list[HostWorkers], dict[int, HostInventory]]:
        infos = by_host(self._worker_infos.get())
        return [summarize_workers(dict(enumerate(on_host))) for on_host in infos], {}

    def _restore(self, workers: WorkerActor, snapshot: Snapshot | None) -> StartingState:
        """Have the replicas that hold the state copy it to those that join."""
        context, allowed = self._context, self._view.regroup_seconds
        if allowed is None:
            return super()._restore(workers, snapshot)
        first_ranks = self._worker_infos.get().values()[:: self._whole.per_replica]
        states = [info.replica_state for info in first_ranks]
        joining = [index for index, held in enumerate(states) if held is None]
        state, *others = filter(None, states)
        assert all(other.position.step == state.position.step for other in others)
        assert self._trainers
        self._trainers.resume_from_peers.broadcast(state, joining)
        if joining:  # copying and compiling take an unknown time
            self._update(
                regroup_seconds=allowed + context.timeouts.unmeasured,
                has_unknown_pauses=context.recipe.train.compile,
            )
        has_validated = bool(state.recent) and isinstance(state.recent[-1], Validated)
        return StartingState(state.position, "peer", None, state.recent, not has_validated)

    def _advance(self, scheduler: StepScheduler) -> Halted | None:
        context, replicas, status = self._context, self._replicas, scheduler.status()
        replicas.note_pause(max(status.longest_pause, status.first_step_seconds))
        if context.recipe.min_live_replicas and not self._is_draining and not scheduler.is_pausing:
            self._read_requests()
            with self._pool.held_by(context.generation):
                timeout = context.timeouts.unmeasured
                for false_start in replicas.dismiss_failed_starts(timeout, is_node_innocent):
                    context.notify(false_start)
                nodes, free_gpu_bytes = self._node_pool.members, self._pool.free_gpu_bytes
                replicas.start_joining(nodes, self._away, context.stored, free_gpu_bytes)
            if replicas.have_all_stepped() and (replicas.ready_to_join() or self._leaving()):
                scheduler.pause()
        # With single steps, the pause can come soon after a joining replica is ready.
        halted = scheduler.advance(draining=self._is_draining, single_steps=bool(replicas.joining))
        if halted and scheduler.is_pausing:
            return halted._replace(joining=(*replicas.ready_to_join(),), leaving=self._leaving())
        return halted

    def _read_requests(self) -> None:
        """Read which replicas a user has asked to leave, up to as many as can be spared."""
        context, total, now = self._context, self._whole.replicate, self._clock.now()
        least = self._limits.min_replicas
        if least and now - self._away_read_at > _REQUEST_SECONDS:
            asked = context.rundir.replicas_away(context.state.launch_epoch) & {*range(total)}
            self._away, self._away_read_at = frozenset(sorted(asked)[: total - least]), now

    def _leaving(self) -> tuple[int, ...]:
        return policy.leaving_replicas(self._view.replicas, self._away, self._limits)

    def _is_whole(self) -> bool:
        return not self._replicas.joining and self._replicas.have_all_stepped()
