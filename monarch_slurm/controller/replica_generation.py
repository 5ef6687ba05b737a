"""A generation whose replicas live apart. Those that are healthy come from the one before."""

import time
from dataclasses import replace
from pathlib import Path

from monarch_slurm.actor import Future, run_on_procs
from monarch_slurm.actor.network import serve_store
from monarch_slurm.checkpoint.snapshot_store import HostInventory
from monarch_slurm.controller.monitors.hangs import UNMEASURED_SECONDS
from monarch_slurm.controller.replica_pool import Replica, ReplicaPool
from monarch_slurm.controller.step_scheduler import StepScheduler
from monarch_slurm.controller.trainer_generation import Start, TrainerGeneration
from monarch_slurm.recipe.parallel_dims import ParallelDims, plan_layout
from monarch_slurm.rundir import events, replica_label
from monarch_slurm.rundir.events import Event
from monarch_slurm.worker import replica_sync
from monarch_slurm.worker.agent_side import HostWorkers, summarize_workers
from monarch_slurm.worker.protocol import ReplicaRendezvous, Validated
from monarch_slurm.worker.trainer import Trainer

_REGROUP_SECONDS = 60
_REQUEST_SECONDS = 0.5


class ReplicaGeneration(TrainerGeneration):
    _crew: ReplicaPool | None = None
    _replicas: tuple[Replica, ...] = ()
    _away: frozenset[int] = frozenset()
    _away_at = 0.0

    def _assemble(self, device: str, procs_per_node: int) -> ParallelDims | None:
        setting, recipe = self._setting, self._setting.stored.recipe
        whole = plan_layout(recipe, self.node_pool.wanted, procs_per_node)
        self._read_requests(whole.replicate)
        with self._spawning:
            self._require_wanted()
            crew = self._crew = self._inherit() or ReplicaPool(
                setting.hub, whole, procs_per_node, self._assignment(whole, device, procs_per_node)
            )
            setting.known.crew = crew
            if is_alive := bool(crew.members):
                crew.admit_recruits()
                measured = max(_REGROUP_SECONDS, 10 * crew.longest_pause)
                self.regroup_seconds = recipe.recovery.hang_timeout or measured
            else:
                self._placed_at = time.monotonic()
                crew.members |= {r.number: r for r in crew.fill_vacancies(self.members, self._away)}
            if len(crew.members) < self._least_replicas:
                return None
            layout = self._layout = replace(whole, replicate=len(crew.members))
            self._whole = whole
            self._replicas, self.procs = (*crew.in_order(),), crew.as_mesh()
            self.members = [node for replica in self._replicas for node in replica.nodes]
            self.replicas = [replica.number for replica in self._replicas]
        self._store = serve_store(address := setting.hub.connection_info.address)
        muster = ReplicaRendezvous(
            self._number, layout, (address, self._store.port), recipe.recovery.heartbeat_timeout
        )
        trainers = self._spawn_trainers([replica.assignment for replica in self._replicas], muster)
        if is_alive:
            self._settle_last_vote()
        self._introductions = trainers.worker_info.call()
        return layout

    @property
    def _least_replicas(self) -> int:
        return self._setting.stored.recipe.min_live_replicas or 1

    def _inherit(self) -> ReplicaPool | None:
        if crew := self._setting.known.crew:
            crew.keep_only(self.node_pool.members, self._away)
            if sum(replica.has_state for replica in crew.members.values()) >= self._least_replicas:
                return crew
            crew.dismiss_all()
        return None

    def _settle_last_vote(self) -> None:
        assert self.procs
        procs = self.procs.proc_ids
        numbers = run_on_procs(procs, replica_sync.halt_votes, self._number).get()
        latest = None
        if min(numbers) != max(numbers):
            [latest] = run_on_procs(
                [procs[numbers.index(max(numbers))]], replica_sync.last_vote
            ).get()
        run_on_procs(procs, replica_sync.settle_votes, self._number, latest)

    def _await_workers(self) -> tuple[list[HostWorkers], dict[int, HostInventory]]:
        rows = self._by_host(self._introductions.get())
        return [summarize_workers(dict(enumerate(row))) for row in rows], {}

    def _find_state(self, trainers: Trainer) -> Start:
        if self.regroup_seconds is None:
            return super()._find_state(trainers)
        size, workers = self._layout.per_replica, self._introductions.get().values()
        firsts = [worker.holdings for worker in workers[::size]]
        holdings = next(filter(None, firsts))
        joining = [index for index, held in enumerate(firsts) if held is None]
        assert all(held.position.step == holdings.position.step for held in filter(None, firsts))
        trainers.resume_from_peers.broadcast(holdings, joining)
        if joining:  # copying and compiling take a time that nobody has measured
            self.regroup_seconds += UNMEASURED_SECONDS
            self.has_unknown_pauses = self._setting.stored.recipe.train.compile
        recent = holdings.recent
        return Start(
            holdings.position,
            "peer",
            recent=recent,
            lacks_validation=not (recent and isinstance(recent[-1], Validated)),
        )

    def note_first_step(self) -> None:
        super().note_first_step()
        for replica in self._replicas:
            replica.has_state = True

    def _advance(self, leases: StepScheduler) -> Event | None:
        crew, recipe = self._crew, self._setting.stored.recipe
        assert crew
        crew.longest_pause = max(
            leases.longest_pause, leases.first_step_seconds, crew.longest_pause
        )
        if recipe.min_live_replicas and not self.draining and not leases.is_pausing:
            self._read_requests(self._whole.replicate)
            self._recruit(crew, leases)
            # A replica that has only just joined counts from its first step on.
            is_settled = all(r.has_state for r in self._replicas)
            if is_settled and (crew.ready_recruits() or self._leavers()):
                leases.pause()
        ending = super()._advance(leases)
        if isinstance(ending, events.Paused):
            joining = [replica.number for replica in crew.ready_recruits()]
            return replace(ending, joining=joining, leaving=self._leavers())
        return ending

    def _recruit(self, crew: ReplicaPool, leases: StepScheduler) -> None:
        setting = self._setting
        with self._spawning:
            self._require_wanted()
            for false_start in crew.dismiss_failed_recruits():
                self._tell(false_start)
            for replica in crew.fill_vacancies(self.node_pool.members, self._away):
                crew.recruit(replica, setting.stored, setting.known.free_gpu_bytes)
        leases.is_brief = bool(crew.recruits)

    def _read_requests(self, replicas: int) -> None:
        least, now = self._setting.stored.recipe.min_live_replicas, time.monotonic()
        if least and now - self._away_at > _REQUEST_SECONDS:
            asked = self._setting.rundir.replicas_away(self._setting.known.launch_epoch)
            known = sorted(asked & {*range(replicas)})
            self._away, self._away_at = frozenset(known[: replicas - least]), now

    def _leavers(self) -> list[int]:
        leaving = [number for number in self.replicas if number in self._away]
        return leaving if len(self.replicas) - len(leaving) >= self._least_replicas else []

    @property
    def is_whole(self) -> bool:
        return not (self._crew and self._crew.recruits) and all(r.has_state for r in self._replicas)

    def uses(self, node: int) -> bool:
        return node in self.members or node in self.node_pool.members

    def log_of(self, rank: int) -> Path:
        label = replica_label(self.replica_of(rank))
        return self._setting.rundir.rank_log(rank % self._layout.per_replica, label)

    def assess(self, failure: events.Failed) -> events.Failed:
        if not self._replicas or (failure.rank is None and failure.cause != "node_lost"):
            return failure
        assert self._crew
        number = None
        if failure.rank is not None:
            failed = self._replicas[failure.rank // self._layout.per_replica]
            self._crew.note_failure(failed)
            number = failed.number
        healthy = [r for r in self._replicas if r.has_state and self._crew.is_sound(r)]
        return replace(failure, replica=number, healthy_replicas=len(healthy))

    def _kill(self, *, keeps_replicas: bool) -> list[Future[None]]:
        crew = self._setting.known.crew
        if crew and keeps_replicas:
            crew.keep_only([*self.members, *self.node_pool.members], frozenset())
            return []
        self._setting.known.crew = None
        return crew.dismiss_all() if crew else []

    def abandon(self, patience: float, *, keeps_replicas: bool = False) -> list[int]:
        stuck = super().abandon(patience, keeps_replicas=keeps_replicas)
        if keeps_replicas and self._trainers:
            # Only now, so that every rank has had the same orders before. There is no timeout,
            # because an interrupted step would damage the state that the next Trainer takes over.
            self._trainers.stop(timeout=None)
        return stuck
