"""A generation of the built-in trainer."""

import pickle
import time

from monarch_slurm import events
from monarch_slurm.actor import Channel, PortReceiver
from monarch_slurm.actor.store import serve_store
from monarch_slurm.checkpoint.catalog import list_checkpoints
from monarch_slurm.checkpoint.snapshots import SnapshotPlan
from monarch_slurm.controller.generation import Generation
from monarch_slurm.controller.leases import Leases
from monarch_slurm.controller.snapshots import Pace, Snapshot, Stock
from monarch_slurm.data.corpus import has_changed
from monarch_slurm.events import Event
from monarch_slurm.recipe.layout import Layout, plan_layout, plan_shrunk_layout
from monarch_slurm.train.reports import StepsDone, Validated
from monarch_slurm.train.trainer import Assignment, Trainer

_SPARE_SECONDS = 15


class TrainingGeneration(Generation):
    refuses_bad_input = True

    def _work(self) -> Event:
        stored, hub, known = self._setting.stored, self._setting.hub, self._setting.known
        if not known.is_corpus_checked and has_changed(stored.corpus, self._setting.rundir.inputs):
            return events.Aborted(
                error="The content of data.files has changed since the run began. "
                "Change it back, then resume."
            )
        known.is_corpus_checked = True
        device, procs_per_node = self._choose_device()
        if (layout := self._plan(procs_per_node)) is None:
            detail = f"The mesh does not fit the {len(self.members)} node(s) that are left."
            return events.Failed(cause="node_lost", step=0, detail=detail, needs_new_job=True)
        self.members = self.members[: layout.workers // procs_per_node]
        procs = self._spawn(self._hosts(), {"gpus": procs_per_node})

        # A new store for each generation, so that no rank can read a stale address.
        store = serve_store(hub.invitation.address)
        assignment = Assignment(
            layout=layout,
            device_type=device,
            workers_per_machine=procs_per_node if self._setting.on_slurm else layout.workers,
            store_address=hub.invitation.address,
            store_port=store.port,
            skipped_steps=frozenset(known.skipped_steps),
            free_gpu_bytes=known.free_gpu_bytes,
            is_audited=self._drill.is_rehearsal,
        )
        self._reports_port, reports = Channel[StepsDone | Validated | None].open()
        trainers = procs.spawn(self.name, Trainer, stored, assignment, self._reports_port)
        introduced = trainers.introduce.call()
        self._await_a_buddy()
        stock = Stock(list(hub.hosts.values()), self._number)
        workers = introduced.get()
        known.free_gpu_bytes = known.free_gpu_bytes or min(
            w.free_gpu_bytes for w in workers.values()
        )

        sizes = [sum(worker.staged_bytes for worker in row) for row in self._by_host(workers)]
        leases, checkpoint, is_from_memory = self._resume(trainers, reports, stock, sizes)
        position = leases.position
        trainers.initialized.get()
        self.leases, self.is_working = leases, True
        self._tell(
            events.GenerationStarted(
                generation=self._number,
                step=position.step,
                training_seconds=position.training_seconds,
                source="memory" if is_from_memory else "disk",
                checkpoint=checkpoint,
                device=device,
                replicate=layout.replicate,
                shard=layout.shard,
                tensor=layout.tensor,
                hosts=[hub.names[node] for node in self.members],
                nodes=self.members,
                pids=[[worker.pid for worker in row] for row in self._by_host(workers)],
            )
        )
        leases.heard_at = time.monotonic()
        while not (ending := leases.advance(draining=self.draining)):
            self._require_wanted()
            self._drill.inject_if_due(self)
        return ending

    def _resume(
        self,
        trainers: Trainer,
        reports: PortReceiver[StepsDone | Validated | None],
        stock: Stock,
        sizes: list[int],
    ) -> tuple[Leases, str | None, bool]:
        """From the newer of memory and disk. Also the checkpoint, and whether it was memory."""
        stored, known = self._setting.stored, self._setting.known
        saved = list_checkpoints(self._setting.rundir)
        saved_step, snapshot = saved[-1].step if saved else 0, stock.newest()
        if snapshot and snapshot.first.position.step < saved_step:
            snapshot = None
        stock.keep_only(snapshot)
        plan = self._plan_snapshots(stock, snapshot, sizes)
        if snapshot:
            position, checkpoint = snapshot.first.position, None
            trainers.restore_snapshot.broadcast(snapshot.sources, position, snapshot.first.reports)
        else:
            position, checkpoint = self._restore_from_disk(trainers)
            saved_step = position.step
        if not plan:
            trainers.initialized.get()
            stock.empty()
        trainers.prepare_to_save.broadcast(plan)
        unlogged = pickle.loads(snapshot.first.reports) if snapshot else []
        leases = self._lease(stored.recipe, trainers, reports, position, saved_step, unlogged)
        if plan:
            leases.pace = Pace(
                trainers.snapshot.call,
                known.seconds_between_faults,
                len(plan.hosts) > 1,
                self._tell,
            )
        return leases, checkpoint, snapshot is not None

    def _plan(self, procs_per_node: int) -> Layout | None:
        recipe = self._setting.stored.recipe
        if len(self.members) == self._wanted_nodes:
            return plan_layout(recipe, len(self.members), procs_per_node)
        return plan_shrunk_layout(recipe, self._wanted_nodes, len(self.members), procs_per_node)

    def _await_a_buddy(self) -> None:
        """For a moment, if the only one could be a spare that is still starting."""
        hub, deadline = self._setting.hub, time.monotonic() + _SPARE_SECONDS
        while len(self.members) == len(hub.hosts) == 1 and time.monotonic() < deadline:
            if not hub.never_joined() - self._lost_nodes:
                return
            self._require_wanted()
            time.sleep(0.05)

    def _present_spare(self) -> int | None:
        hosts = self._setting.hub.hosts.copy()
        return next((host for node, host in hosts.items() if node not in self.members), None)

    def _plan_snapshots(
        self, stock: Stock, restored: Snapshot | None, sizes: list[int]
    ) -> SnapshotPlan | None:
        known = self._setting.known
        if not self._setting.stored.recipe.has_snapshots:
            return None
        hosts = self._hosts()._members
        if len(hosts) == 1 and (spare := self._present_spare()):  # as the only node's buddy
            hosts, sizes = [*hosts, spare], [*sizes, 0]
        sharing = 1 if self._setting.on_slurm else len(hosts)
        if reason := stock.shortfall(hosts, sizes, sharing):
            if not known.is_without_snapshots:
                self._tell(events.SnapshotsOff(reason=reason))
            known.is_without_snapshots = True
            return None
        return SnapshotPlan(self._number, 1 - restored.first.label.slot if restored else 0, hosts)
