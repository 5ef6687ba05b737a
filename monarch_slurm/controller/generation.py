"""One start of the workers, driven on a thread of its own. It is a client of the actor API."""

import contextlib
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from monarch_slurm.actor import (
    ActorError,
    Future,
    HostMesh,
    MeshFailure,
    Port,
    PortReceiver,
    ProcMesh,
    SupervisionError,
    ValueMesh,
    run_in_background,
    run_on_hosts,
)
from monarch_slurm.actor.host import current_relay
from monarch_slurm.checkpoint.catalog import Checkpoint
from monarch_slurm.checkpoint.manifest import Damage, Position, find_damage
from monarch_slurm.controller.checkpointing import newest_verified
from monarch_slurm.controller.context import ControllerContext
from monarch_slurm.controller.diagnosis import exception_failure
from monarch_slurm.controller.fault_injection import FaultInjector
from monarch_slurm.controller.metrics_log import MetricsLog
from monarch_slurm.controller.node_checks import (
    NodeError,
    UnfitError,
    record_conditions,
    require_sound,
    settle_device,
)
from monarch_slurm.controller.profiling import Profiling
from monarch_slurm.controller.step_scheduler import StepScheduler
from monarch_slurm.errors import MonarchSlurmError
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.recovery.node_pool import NodePool
from monarch_slurm.rundir import events
from monarch_slurm.rundir.crashes import parse_crash
from monarch_slurm.rundir.events import Event
from monarch_slurm.worker.protocol import StepsDone, Validated, WorkerActor

T = TypeVar("T")

_STOP_SECONDS = 5


class AbandonedError(Exception):
    """Ends a generation's thread."""


class Generation:
    """Its actors' names begin with its own, by which their failures are known."""

    label = "rank"
    """Names the workers' logs."""
    has_unknown_pauses = False
    """Whether its steps may include work, such as a validation, that we are not told of."""
    refuses_bad_input = False
    """Whether an InputError in a worker is our own, which no restart would cure."""

    def __init__(
        self,
        number: int,
        setting: ControllerContext,
        node_pool: NodePool,
        tell: Callable[[Event], None],
    ) -> None:
        self.name = f"generation{number}"
        self.began = time.monotonic()
        self.leases: StepScheduler | None = None
        self.is_working = False
        """Whether the workers have started, and may have something to save."""
        self.reads_checkpoint = False
        self.draining = False
        self.was_signalled = False
        """Whether Slurm has sent SIGTERM to the workers too."""
        self._number = number
        self._setting = setting
        self.members = list(node_pool.members)
        """Its nodes, in rank order."""
        self.procs: ProcMesh | None = None
        self.node_pool = node_pool
        self.follows_failure = True
        """Whether its first step ends a recovery, if there has been one."""
        self.regroup_seconds: float | None = None
        """Where workers come from the last generation: the time allowed up to their first step."""
        self._placed_at: float | None = None
        self._saved_before = bool(setting.known.save_seconds)
        self._drill = FaultInjector(setting, tell)
        self._reports_port: Port[Any] | None = None
        self._tell = tell
        self._recorder = MetricsLog(setting, tell)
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

    def unled_silence(self) -> float | None:
        """While the workers run code that reports no steps: the seconds since a sign of life."""
        return None

    def outlives(self, node: int) -> bool:
        """Whether it may go on without this member."""
        return False

    def uses(self, node: int) -> bool:
        return node in self.members

    @property
    def is_whole(self) -> bool:
        """Whether no replica is on its way back."""
        return True

    def assess(self, failure: events.Failed) -> events.Failed:
        """With what it means for the replicas."""
        return failure

    def replica_of(self, rank: int) -> int:
        return rank

    def log_of(self, rank: int) -> Path:
        return self._setting.rundir.rank_log(rank, self.label)

    def place_of(self, rank: int) -> tuple[int, str]:
        """The node and the host's name."""
        node = self.members[rank // self.procs.extent.get("gpus", 1) if self.procs else 0]
        return node, self._setting.hub.names[node]

    def first_rank_on(self, node: int) -> int | None:
        per_node = self.procs.extent.get("gpus") if self.procs else None
        return per_node * self.members.index(node) if per_node and node in self.members else None

    def note_first_step(self) -> None:
        if self._placed_at:
            seconds = time.monotonic() - self._placed_at
            self._setting.known.start_seconds[len(self.members)] = seconds
        if self.leases and self.follows_failure:
            self._recorder.log_recovery(self.leases.first_step + 1)

    def log_health(self, scalars: dict[str, float]) -> None:
        self._recorder.log_latest(scalars)

    def record_conditions(self) -> None:
        """In the background, as nothing waits for it."""
        nodes = [*dict.fromkeys(self.members)]
        run_in_background(partial(record_conditions, self._setting, self._number, nodes))

    def leave_workers_to_successor(self) -> None:
        """Where the next generation can kill them as it starts its own, and save a round trip."""

    def _kill(self, *, keeps_replicas: bool) -> list[Future[None]]:
        """Those to wait for."""
        return [self.procs.kill()] if self.procs else []

    def abandon(self, patience: float, *, keeps_replicas: bool = False) -> list[int]:
        """Kill the workers, and finish the writing. Returns the nodes where some live on."""
        with self._spawning:
            self._abandoned = True
        if self._reports_port:
            self._reports_port.send(None)  # wakes the thread
        stuck, deadline = [], time.monotonic() + patience
        killed = self._kill(keeps_replicas=keeps_replicas)
        if not all(end.wait(max(deadline - time.monotonic(), 0)) for end in killed):
            hosts = self._setting.hub.hosts.copy()
            asked = run_on_hosts(hosts.values(), _count_procs)
            deadline = time.monotonic() + 1
            for node, host in hosts.items():
                count = asked[host]
                is_known = count.wait(max(deadline - time.monotonic(), 0)) and not count.exception()
                stuck += [node] if is_known and count.get() else []
        self._thread.join(_STOP_SECONDS)
        self._recorder.close()
        return stuck

    def _run(self) -> None:
        ending: Event
        try:
            ending = self._work()
        except (SupervisionError, AbandonedError):
            return  # a failure reaches the controller by its hook
        except UnfitError as unfit:
            ending = unfit.failure
        except NodeError as error:
            ending = error.ending
        except ActorError as error:
            ending = exception_failure(error, self)
        except MonarchSlurmError as error:
            ending = events.Aborted(error=str(error))
        except Exception:
            detail = f"The controller raised an exception.\n{traceback.format_exc()}"
            if crash := parse_crash(traceback.format_exc(), "controller"):
                self._tell(crash)
                detail = f"The controller on {crash.host} raised {crash.signature}."
            ending = events.Failed(cause="exception", step=self.step, detail=detail)
        self._tell(ending)

    def _work(self) -> Event:
        """Returns how it ended."""
        raise NotImplementedError

    def _require_wanted(self) -> None:
        if self._abandoned:
            raise AbandonedError

    def _hosts(self) -> HostMesh:
        """Waits for the members to join."""
        while True:
            with self._spawning, contextlib.suppress(KeyError):
                self._require_wanted()
                return self._setting.hub.use(dict.fromkeys(self.members))
            time.sleep(0.02)

    def _spawn(self, hosts: HostMesh, per_host: dict[str, int]) -> ProcMesh:
        with self._spawning:
            self._require_wanted()
            self._placed_at = time.monotonic()
            self.procs = hosts.spawn_procs(per_host, name=self.label)
        return self.procs

    def _restore_from_disk(self, trainers: WorkerActor) -> tuple[Position, str | None]:
        """From the newest sound checkpoint, whose path in the run directory is returned too."""
        self.reads_checkpoint = self._saved_before
        checkpoint, position = newest_verified(
            self._setting.rundir,
            trainers,
            saved_before=self._saved_before,
            tell=self._tell,
            confirm=self._confirm_damage,
        )
        trainers.restore.broadcast(checkpoint.path if checkpoint else None, position)
        return position, checkpoint.relative_path if checkpoint else None

    def _confirm_damage(self, rank: int, checkpoint: Checkpoint, damage: Damage) -> None:
        """Raises UnfitError if another node finds the files sound.

        One node's bad mount or memory must not send the run back to an older checkpoint.
        """
        node, name = self.place_of(rank)
        others = [host for other, host in self._setting.hub.hosts.copy().items() if other != node]
        if not others:
            return
        [answer] = run_on_hosts(others[:1], find_damage, checkpoint.path, [damage.file]).values()
        while not answer.wait(0.1):
            self._require_wanted()
        if not answer.exception() and answer.get() is None:
            finding = f"misread {checkpoint.relative_path}, which another node can read: {damage}"
            raise UnfitError("failed_read", node, name, finding)

    def _lease(
        self,
        recipe: Recipe,
        trainers: WorkerActor,
        reports: PortReceiver[StepsDone | Validated | None],
        position: Position,
        recent: Sequence[StepsDone | Validated] = (),
    ) -> StepScheduler:
        self._recorder.begin(self._number, position.step, recipe.train.steps, recent)
        checkpoint_at = partial(Checkpoint.at, self._setting.rundir, generation=self._number)
        leases = StepScheduler(
            recipe,
            trainers,
            reports,
            self._recorder,
            position,
            checkpoint_at,
            self._tell,
            self._setting.known,
            Profiling(self._setting.rundir, self._number, trainers),
        )
        leases.ceiling = self._drill.ceiling_after(position.step)
        return leases

    def _choose_device(self) -> tuple[str, int]:
        setting, hosts = self._setting, self._hosts()
        require_sound(setting, self.members, hosts, self._require_wanted)
        return settle_device(setting, self.members, hosts, self.node_pool.wanted, self.name)

    @staticmethod
    def _by_host(values: ValueMesh[T]) -> list[list[T]]:
        return [values.slice(hosts=index).values() for index in range(values.size("hosts"))]


def _count_procs() -> int:
    relay = current_relay()
    return len(relay.children()) if relay else 0
