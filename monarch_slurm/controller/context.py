"""What all generations of one controller have in common."""

import time
from dataclasses import dataclass, field

from monarch_slurm.actor import Future, ProcMesh
from monarch_slurm.actor.network import Hub
from monarch_slurm.controller.replica_pool import ReplicaPool
from monarch_slurm.node.service import NodeDescription
from monarch_slurm.run.state import RunState
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir, clock, events
from monarch_slurm.rundir.journal import Journal


@dataclass
class Knowledge:
    """What one generation learns, and the next need not."""

    origin: float
    """When the run would have begun, had it never paused between launches."""
    launch_epoch: int
    faults: int
    save_seconds: list[float]
    skipped_steps: set[int]
    saved_at: float
    last_hang: events.Failed | None = None
    """The latest that may only have been a slow step or save."""
    start_seconds: dict[int, float] = field(default_factory=dict)
    """Up to the first step, by the number of nodes."""
    gpus: dict[int, int] = field(default_factory=dict)
    """By node."""
    device: tuple[str, int] | None = None
    """Its type, and the workers a node."""
    free_gpu_bytes: int | None = None
    """The least that a worker of the first generation found."""
    checks: dict[int, Future[str | None]] = field(default_factory=dict)
    """By host, what the quick check has against it."""
    descriptions: dict[int, dict[int, Future[NodeDescription]]] = field(default_factory=dict)
    """By the number of nodes that train, and by host."""
    owes_save: bool = False
    """Whether a person has asked for one."""
    leftovers: list[ProcMesh] = field(default_factory=list)
    """Workers of earlier generations that have yet to be killed."""
    crew: ReplicaPool | None = None
    is_corpus_checked: bool = False
    is_without_snapshots: bool = False

    @classmethod
    def of(cls, history: RunState) -> "Knowledge":
        assert history.launch
        return cls(
            origin=history.launch.time - history.earlier_seconds,
            launch_epoch=history.launch_epoch,
            faults=len(history.recoveries),
            save_seconds=list(history.save_seconds),
            skipped_steps=set(history.skipped_steps),
            last_hang=history.last_hang,
            saved_at=time.monotonic() - max(clock.now() - history.last_saved_at, 0),
        )

    def seconds_between_faults(self) -> float:
        return max(clock.now() - self.origin, 0) / (self.faults + 1)


@dataclass(frozen=True)
class ControllerContext:
    rundir: RunDir
    stored: StoredRecipe
    hub: Hub
    journal: Journal
    on_slurm: bool
    known: Knowledge
