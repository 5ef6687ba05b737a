"""A generation of the built-in trainer."""

import contextlib
import pickle
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from monarch_slurm.actor import Channel, Future, IntRanges, call_reduced
from monarch_slurm.actor.network import serve_store
from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.snapshot_store import HostInventory
from monarch_slurm.checkpoint.snapshots import SnapshotPlan
from monarch_slurm.controller.generation import Generation
from monarch_slurm.controller.monitors.stragglers import StragglerMonitor
from monarch_slurm.controller.snapshots import SnapshotInventory, SnapshotScheduler
from monarch_slurm.controller.step_scheduler import StepScheduler
from monarch_slurm.data.corpus import corpus_has_changed
from monarch_slurm.recipe.parallel_dims import ParallelDims, plan_layout, plan_shrunk_layout
from monarch_slurm.report.format import format_event
from monarch_slurm.rundir import events
from monarch_slurm.rundir.events import Event
from monarch_slurm.worker import agent_side
from monarch_slurm.worker.protocol import (
    Assignment,
    GenerationConfig,
    ReplicaRendezvous,
    StepsDone,
    Validated,
)
from monarch_slurm.worker.trainer import Trainer

_SPARE_SECONDS = 15


@dataclass(frozen=True)
class Start:
    """The state that a generation begins with."""

    position: Position
    source: Literal["disk", "memory", "peer"]
    checkpoint: str | None = None
    recent: Sequence[StepsDone | Validated] = ()
    """Reports that may not have been logged."""
    lacks_validation: bool = False


class TrainerGeneration(Generation):
    refuses_bad_input = True
    replicas: Sequence[int] = ()
    """Their numbers in rank order, where they live apart."""
    _trainers: Trainer | None = None
    _has_successor = False
    _layout: ParallelDims

    def _work(self) -> Event:
        stored, known = self._setting.stored, self._setting.known
        if not known.is_corpus_checked and corpus_has_changed(
            stored.corpus, self._setting.rundir.inputs
        ):
            return events.Aborted(
                error="The content of data.files has changed since the run began. "
                "Change it back, then resume."
            )
        known.is_corpus_checked = True
        device, procs_per_node = self._choose_device()
        if (layout := self._assemble(device, procs_per_node)) is None:
            detail = f"The mesh does not fit the {len(self.members)} node(s) that are left."
            return events.Failed(cause="node_lost", step=0, detail=detail, needs_new_job=True)
        self._layout = layout
        leases = self._begin(device, layout)
        while not (ending := self._advance(leases)):
            self._require_wanted()
            self._drill.inject_if_due(self)
        return ending

    def replica_of(self, rank: int) -> int:
        index = rank // self._layout.per_replica
        return self.replicas[index] if self.replicas else index

    def _assemble(self, device: str, procs_per_node: int) -> ParallelDims | None:
        """Starts the trainers, unless no layout fits the nodes."""
        recipe, wanted = self._setting.stored.recipe, self.node_pool.wanted
        if len(self.members) == wanted:
            layout: ParallelDims | None = plan_layout(recipe, wanted, procs_per_node)
        else:
            layout = plan_shrunk_layout(recipe, wanted, len(self.members), procs_per_node)
        if layout:
            self.members = self.members[: layout.workers // procs_per_node]
            hosts, assignment = self._hosts(), self._assignment(layout, device, procs_per_node)
            self._host_numbers, fold = (
                hosts.host_ids,
                partial(agent_side.summarize_with_inventory, self._number),
            )
            with self._setting.hub.batch():
                with self._spawning:
                    self._require_wanted()
                    self._kill_leftovers()  # each new worker waits for its own node's to be gone
                self._spawn(hosts, {"gpus": procs_per_node})
                trainers = self._spawn_trainers([assignment], None)
                self._introduced = call_reduced(trainers.worker_info, fold)
        return layout

    def leave_workers_to_successor(self) -> None:
        self._has_successor = True

    def _kill(self, *, keeps_replicas: bool) -> list[Future[None]]:
        self._setting.known.leftovers += [self.procs] if self.procs else []
        return [] if self._has_successor else self._kill_leftovers()

    def _kill_leftovers(self) -> list[Future[None]]:
        known = self._setting.known
        leftovers, known.leftovers = known.leftovers, []
        return [procs.kill() for procs in leftovers]

    def _assignment(self, layout: ParallelDims, device: str, procs_per_node: int) -> Assignment:
        # A new store each time, so that no rank can read a stale address.
        self._rendezvous = serve_store(address := self._setting.hub.connection_info.address)
        return Assignment(
            layout=layout,
            shares=layout.data_parallel,
            device_type=device,
            workers_per_machine=procs_per_node if self._setting.on_slurm else layout.workers,
            store=(address, self._rendezvous.port),
            free_gpu_bytes=self._setting.known.free_gpu_bytes,
        )

    def _spawn_trainers(
        self, assignments: list[Assignment], muster: ReplicaRendezvous | None
    ) -> Trainer:
        orders = GenerationConfig(
            generation=self._number,
            assignments=assignments,
            muster=muster,
            skipped_steps=frozenset(self._setting.known.skipped_steps),
            is_audited=self._drill.is_rehearsal,
        )
        with self._spawning:
            self._require_wanted()
            assert self.procs
            self._reports_port, self._reports = Channel[StepsDone | Validated | None].open()
            stored = self._setting.stored
            self._trainers = self.procs.spawn(
                self.name, Trainer, stored, orders, self._reports_port
            )
        return self._trainers

    def _await_workers(self) -> tuple[list[agent_side.HostWorkers], dict[int, HostInventory]]:
        """One row for each of `members`, and by host the snapshots that are known to be there."""
        rows, held = zip(*self._introduced.get(), strict=True)
        return [*rows], dict(zip(self._host_numbers, held, strict=True))

    def _begin(self, device: str, layout: ParallelDims) -> StepScheduler:
        trainers, hub, known = self._trainers, self._setting.hub, self._setting.known
        assert trainers
        self._await_a_buddy()
        rows, held = self._await_workers()
        self._require_wanted()
        self._stock = SnapshotInventory(hub.hosts.copy().values(), self._number, held)
        newest, saved = self._stock.newest(), list_checkpoints(self._setting.rundir)
        saved_step = saved[-1].step if saved else 0
        is_useful = newest and newest.first.position.step >= saved_step
        self._snapshot = newest if is_useful else None
        known.free_gpu_bytes = known.free_gpu_bytes or min(row.free_gpu_bytes for row in rows)
        plan = self._plan_snapshots([row.staged_bytes for row in rows])
        # Only a restore from disk, and giving up snapshots, wait for answers in between.
        with hub.batch() if plan and self._snapshot else contextlib.nullcontext():
            start = self._find_state(trainers)
            self._stock.keep_only(self._snapshot)
            if not plan:
                if start.source == "memory":
                    trainers.initialized.get()
                self._stock.empty()
            trainers.prepare_to_save.broadcast(plan)
            leases = self._first_leases(trainers, start, plan)
            saved_step = start.position.step if start.source == "disk" else saved_step
            leases.catch_up_from(saved_step, lacks_validation=start.lacks_validation)
            restored = None if start.source == "peer" else trainers.initialized
            if not self.draining:
                leases.grant_ahead()
        if restored:
            restored.get()
        self.leases, self.is_working = leases, True
        self._tell(
            events.GenerationStarted(
                generation=self._number,
                step=start.position.step,
                training_seconds=start.position.training_seconds,
                source=start.source,
                checkpoint=start.checkpoint,
                device=device,
                replicate=layout.replicate,
                shard=layout.shard,
                tensor=layout.tensor,
                replicas=list(self.replicas),
                hosts=[hub.names[node] for node in self.members],
                nodes=self.members,
                pids=[row.pids for row in rows],
            )
        )
        leases.heard_at = time.monotonic()
        return leases

    def _find_state(self, trainers: Trainer) -> Start:
        """Orders the restore, from the newer of memory and disk."""
        if snapshot := self._snapshot:
            trainers.restore.broadcast(snapshot, snapshot.first.position)
            first = snapshot.first
            return Start(first.position, "memory", recent=pickle.loads(first.reports))
        position, checkpoint = self._restore_from_disk(trainers)
        is_imported = bool(self._setting.stored.recipe.model.init_from) and not position.step
        return Start(position, "disk", checkpoint, lacks_validation=is_imported)  # as a baseline

    def _first_leases(
        self, trainers: Trainer, start: Start, plan: SnapshotPlan | None
    ) -> StepScheduler:
        recipe, known = self._setting.stored.recipe, self._setting.known
        leases = self._lease(recipe, trainers, self._reports, start.position, start.recent)
        if plan:
            has_buddies = len(plan.hosts) > 1
            order = partial(call_reduced, trainers.snapshot, agent_side.worst_snapshot)
            leases.pace = SnapshotScheduler(
                order, known.seconds_between_faults, has_buddies, self._tell
            )

        def ask(suspect_seconds: float) -> Future[list[agent_side.HostTimes | None]]:
            return call_reduced(
                trainers.rank_times, partial(agent_side.summarize_times, suspect_seconds)
            )

        self._stragglers = StragglerMonitor(ask, recipe.recovery.straggler_ratio, len(self.members))
        return leases

    def _advance(self, leases: StepScheduler) -> Event | None:
        if ranks := self._stragglers.look():
            scalars = {"slowest_rank": float(ranks[0].rank), "slowest_rank_ratio": ranks[0].ratio}
            self._recorder.log_latest({f"performance/{n}": value for n, value in scalars.items()})
            if slow := self._stragglers.judge(ranks):
                node, host = self.place_of(slow.rank)
                found = events.StragglerFound(
                    rank=slow.rank,
                    host=host,
                    node=node,
                    step=self.step,
                    part=slow.part,
                    ratio=round(slow.ratio, 2),
                )
                self._recorder.log_latest({}, {"stragglers": format_event(found) or ""})
                self._tell(found)
        return leases.advance(draining=self.draining)

    def _await_a_buddy(self) -> None:
        """For a moment, if the only one could be a spare that is still starting."""
        hub, deadline = self._setting.hub, time.monotonic() + _SPARE_SECONDS
        while len({*self.members}) == len(hub.hosts) == 1 and time.monotonic() < deadline:
            if not hub.never_joined() - self.node_pool.lost:
                return
            self._require_wanted()
            time.sleep(0.05)

    def _present_spare(self) -> int | None:
        hosts = self._setting.hub.hosts.copy()
        return next((host for node, host in hosts.items() if node not in self.members), None)

    def _plan_snapshots(self, staged_bytes: list[int]) -> SnapshotPlan | None:
        """Given those of each of `members`."""
        known, kept = self._setting.known, self._snapshot
        if not self._setting.stored.recipe.has_snapshots:
            return None
        assert self.procs
        sizes: Counter[int] = Counter()
        per_host = self.procs.size("gpus")
        for row, size in enumerate(staged_bytes):
            host, _ = self.procs.proc_id(row * per_host)
            sizes[host] += size
        if len(sizes) == 1 and (spare := self._present_spare()):  # as the only node's buddy
            sizes[spare] = 0
        sharing = 1 if self._setting.on_slurm else len(sizes)
        if reason := self._stock.shortfall([*sizes], [*sizes.values()], sharing):
            if not known.is_without_snapshots:
                self._tell(events.SnapshotsOff(reason=reason))
            known.is_without_snapshots = True
            return None
        return SnapshotPlan(
            self._number, 1 - kept.first.label.slot if kept else 0, IntRanges(sizes)
        )
