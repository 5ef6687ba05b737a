"""A generation of the built-in trainer."""

from monarch_slurm import events
from monarch_slurm.actor import Channel
from monarch_slurm.actor.store import serve_store
from monarch_slurm.controller.generation import Generation, pids_by_host
from monarch_slurm.events import Event
from monarch_slurm.recipe.corpus import describe_files
from monarch_slurm.recipe.layout import plan_layout
from monarch_slurm.train.reports import StepsDone, Validated
from monarch_slurm.train.trainer import Assignment, Trainer


class TrainingGeneration(Generation):
    def _work(self) -> Event:
        stored, hub = self._setting.stored, self._setting.hub
        if describe_files(stored.corpus.files) != stored.corpus:
            return events.Aborted(
                error="The content of data.files has changed since the run began. "
                "Change it back, then resume."
            )
        hosts = self._await_hosts()
        device, procs_per_node = self._choose_device(hosts)
        layout = plan_layout(stored.recipe, len(hosts), procs_per_node)
        procs = self._spawn(hub.mesh, {"gpus": procs_per_node})

        # A new store for each generation, so that no rank can read a stale address.
        store = serve_store(hub.invitation.address)
        per_machine = procs_per_node if self._setting.on_slurm else layout.workers
        assignment = Assignment(layout, device, per_machine, hub.invitation.address, store.port)
        port, reports = Channel[StepsDone | Validated].open()
        trainers = procs.spawn(self.name, Trainer, stored, assignment, port)
        leases, checkpoint = self._resume(stored.recipe, trainers, reports)
        started = events.GenerationStarted(
            pids=pids_by_host(trainers.pid.call().get()),
            generation=self._number,
            step=leases.position.step,
            checkpoint=checkpoint,
            device=device,
            replicate=layout.replicate,
            shard=layout.shard,
            hosts=hosts,
        )
        self.leases, self.is_working = leases, True
        self._tell(started)
        while not (ending := leases.advance(draining=self.draining)):
            self._require_wanted()
        return ending
