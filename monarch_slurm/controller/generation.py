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
from monarch_slurm.actor import (
    ActorError,
    HostMesh,
    MeshFailure,
    PortReceiver,
    ProcMesh,
    SupervisionError,
    ValueMesh,
)
from monarch_slurm.actor.network import Hub
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.controller.diagnosis import exception_failure
from monarch_slurm.controller.leases import Leases
from monarch_slurm.controller.recorder import Recorder
from monarch_slurm.controller.restore import newest_verified
from monarch_slurm.errors import MonarchSlurmError
from monarch_slurm.events import Event
from monarch_slurm.journal import Journal
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.recipe.stored import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.train.devices import choose_device, count_gpus
from monarch_slurm.train.reports import StepsDone, Validated
from monarch_slurm.train.trainer import Trainer

_STOP_SECONDS = 5


@dataclass(frozen=True)
class Setting:
    """What all generations of a job have in common."""

    rundir: RunDir
    stored: StoredRecipe
    hub: Hub
    journal: Journal
    on_slurm: bool


class AbandonedError(Exception):
    """Ends a generation's thread."""


class Generation:
    """Its actors' names begin with its own, by which their failures are known."""

    label = "rank"
    """Names the workers' logs."""

    def __init__(
        self, number: int, setting: Setting, saved_before: bool, tell: Callable[[Event], None]
    ) -> None:
        self.name = f"generation{number}"
        self.began = time.monotonic()
        self.leases: Leases | None = None
        self.is_working = False
        """Whether the workers have started, and may have something to save."""
        self.draining = False
        self.was_signalled = False
        """Whether Slurm has sent SIGTERM to the workers too."""
        self._number = number
        self._setting = setting
        self._saved_before = saved_before
        self._tell = tell
        self._recorder = Recorder(setting.rundir, setting.stored.recipe, setting.journal)
        self._procs: ProcMesh | None = None
        self._abandoned = False
        self._spawning = threading.Lock()
        self._thread = threading.Thread(target=self._run, name=self.name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def step(self) -> int:
        return self.leases.position.step if self.leases else 0

    def excuses(self, failure: MeshFailure) -> bool:
        """Whether the end of one of its workers was as it should be."""
        return False

    def has_saved_by_itself(self) -> bool:
        """Of code that keeps its own checkpoints."""
        return False

    def unled_silence(self) -> float | None:
        """While the workers run code that reports no steps: the seconds since a sign of life."""
        return None

    def abandon(self) -> None:
        """Kill the workers, and finish what is being written."""
        with self._spawning:
            self._abandoned = True
        if self._procs:
            with contextlib.suppress(TimeoutError):
                self._procs.kill().get(_STOP_SECONDS)
        self._thread.join(_STOP_SECONDS)
        self._recorder.close()

    def _run(self) -> None:
        ending: Event
        try:
            ending = self._work()
        except (SupervisionError, AbandonedError):
            return  # a failure reaches the controller by its hook
        except ActorError as error:
            ending = exception_failure(error, self.step, self.label)
        except MonarchSlurmError as error:
            ending = events.Aborted(error=str(error))
        except Exception:
            detail = f"The controller raised an exception.\n{traceback.format_exc()}"
            ending = events.Failed(cause="exception", step=self.step, detail=detail)
        self._tell(ending)

    def _work(self) -> Event:
        """Returns how it ended."""
        raise NotImplementedError

    def _require_wanted(self) -> None:
        if self._abandoned:
            raise AbandonedError

    def _await_hosts(self) -> list[str]:
        while self._setting.hub.missing():
            self._require_wanted()
            time.sleep(0.02)
        return self._setting.hub.host_names()

    def _spawn(self, hosts: HostMesh, per_host: dict[str, int]) -> ProcMesh:
        with self._spawning:
            self._require_wanted()
            self._procs = hosts.spawn_procs(per_host, name=self.label)
        return self._procs

    def _resume(
        self, recipe: Recipe, trainers: Trainer, reports: PortReceiver[StepsDone | Validated]
    ) -> tuple[Leases, str | None]:
        """Restore the newest sound checkpoint. Returns its path in the run directory too."""
        rundir = self._setting.rundir
        checkpoint, position = newest_verified(
            rundir, trainers, saved_before=self._saved_before, tell=self._tell
        )
        trainers.restore.broadcast(checkpoint.path if checkpoint else None, position)
        self._recorder.begin(self._number, position.step, recipe.train.steps)
        checkpoint_at = partial(Checkpoint.at, rundir, generation=self._number)
        leases = Leases(
            recipe, trainers, reports, self._recorder, position, checkpoint_at, self._tell
        )
        return leases, checkpoint.relative_path if checkpoint else None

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


def pids_by_host(pids: ValueMesh[int]) -> list[list[int]]:
    return [pids.slice(hosts=index).values() for index in range(pids.size("hosts"))]
