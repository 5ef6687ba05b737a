"""One start of the workers, driven on a thread of its own. It is a client of the actor API."""

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from monarch_slurm import events
from monarch_slurm.actor import ActorError, Channel, ProcMesh, SupervisionError
from monarch_slurm.actor.network import Hub
from monarch_slurm.actor.store import serve_store
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.controller.diagnosis import exception_failure
from monarch_slurm.controller.leases import Leases
from monarch_slurm.controller.recorder import Recorder
from monarch_slurm.controller.restore import newest_verified
from monarch_slurm.errors import MonarchSlurmError
from monarch_slurm.events import Event
from monarch_slurm.journal import Journal
from monarch_slurm.recipe.corpus import describe_files
from monarch_slurm.recipe.layout import plan_layout
from monarch_slurm.recipe.stored import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.train.devices import choose_device, count_gpus
from monarch_slurm.train.reports import StepsDone, Validated
from monarch_slurm.train.trainer import Assignment, Trainer

_STOP_SECONDS = 5


@dataclass(frozen=True)
class Setting:
    """What all generations of a job have in common."""

    rundir: RunDir
    stored: StoredRecipe
    hub: Hub
    journal: Journal
    on_slurm: bool


class Generation:
    def __init__(
        self, number: int, setting: Setting, saved_before: bool, tell: Callable[[Event], None]
    ) -> None:
        self.name = f"generation{number}"
        self.began = time.monotonic()
        self.leases: Leases | None = None
        self.draining = False
        self._number = number
        self._setting = setting
        self._saved_before = saved_before
        self._tell = tell
        self._recorder = Recorder(setting.rundir, setting.stored.recipe, setting.journal)
        self._procs: ProcMesh | None = None
        self._abandoned = False
        self._spawning = threading.Lock()
        self._thread = threading.Thread(target=self._run, name=self.name, daemon=True)
        self._thread.start()

    @property
    def step(self) -> int:
        return self.leases.position.step if self.leases else 0

    def abandon(self) -> None:
        """Kill the workers, and finish what is being written."""
        with self._spawning:
            self._abandoned = True
        if self._procs:
            with contextlib.suppress(SupervisionError, TimeoutError):
                self._procs.stop().get(_STOP_SECONDS)
        self._thread.join(_STOP_SECONDS)
        self._recorder.close()

    def _run(self) -> None:
        try:
            ending = self._train()
        except SupervisionError:
            return  # the failure itself reaches the controller by its hook
        except ActorError as error:
            ending = exception_failure(error, self.step)
        except MonarchSlurmError as error:
            ending = events.Aborted(error=str(error))
        except Exception:
            detail = f"The controller raised an exception.\n{traceback.format_exc()}"
            ending = events.Failed(cause="exception", step=self.step, detail=detail)
        if ending:
            self._tell(ending)

    def _train(self) -> Event | None:
        rundir, stored, hub = self._setting.rundir, self._setting.stored, self._setting.hub
        recipe = stored.recipe
        if describe_files(stored.corpus.files) != stored.corpus:
            return events.Aborted(
                error="The content of data.files has changed since the run began. "
                "Change it back, then resume."
            )
        while hub.missing() and not self._abandoned:
            time.sleep(0.02)
        if self._abandoned:
            return None
        hosts = hub.host_names()
        device, procs_per_node = self._choose_device(hosts)
        layout = plan_layout(recipe, len(hosts), procs_per_node)
        with self._spawning:
            if self._abandoned:
                return None
            self._procs = hub.mesh.spawn_procs({"gpus": procs_per_node}, name=self.name)

        # A new store for each generation, so that no rank can read a stale address.
        store = serve_store(hub.invitation.address)
        per_machine = procs_per_node if self._setting.on_slurm else layout.workers
        assignment = Assignment(layout, device, per_machine, hub.invitation.address, store.port)
        port, reports = Channel[StepsDone | Validated].open()
        trainers = self._procs.spawn(self.name, Trainer, stored, assignment, port)
        checkpoint, position = newest_verified(
            rundir, trainers, saved_before=self._saved_before, tell=self._tell
        )
        trainers.restore.broadcast(checkpoint.path if checkpoint else None, position)
        pids = trainers.pid.call().get()

        self._recorder.begin(self._number, position.step)
        checkpoint_at = partial(Checkpoint.at, rundir, generation=self._number)
        self.leases = Leases(
            recipe, trainers, reports, self._recorder, position, checkpoint_at, self._tell
        )
        self._tell(
            events.GenerationStarted(
                generation=self._number,
                step=position.step,
                checkpoint=f"checkpoints/{checkpoint.path.name}" if checkpoint else None,
                device=device,
                replicate=layout.replicate,
                shard=layout.shard,
                hosts=hosts,
                pids=[list(pids.slice(hosts=index).values()) for index in range(len(hosts))],
            )
        )
        ending = None
        while ending is None and not self._abandoned:
            ending = self.leases.advance(draining=self.draining)
        return ending

    def _choose_device(self, hosts: list[str]) -> tuple[str, int]:
        cluster, mesh = self._setting.stored.recipe.cluster, self._setting.hub.mesh
        counts = [0] * len(hosts) if cluster.device == "cpu" else count_gpus(mesh, self.name)
        on_slurm = self._setting.on_slurm
        if not on_slurm:  # the nodes are one machine, and share its GPUs
            counts = [count // len(hosts) for count in counts]
        job_has_gpus = on_slurm and os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
        return choose_device(
            cluster, dict(zip(hosts, counts, strict=True)), job_has_gpus=job_has_gpus
        )
