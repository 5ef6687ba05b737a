"""The actor behind a script's `Loop`. It queues the controller's calls for the script's thread.

It is spawned before the script starts, so this module must not import torch.
"""

from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

from monarch_slurm.actor import Port, current_rank, endpoint
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.snapshot_store import Snapshot
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.profiles import ProfileRequest
from monarch_slurm.worker.protocol import LoopEvent, Report, SaveResult, WorkerActor


@dataclass(frozen=True)
class Restore:
    """A queued call of `restore`."""

    source: Path | Snapshot | None
    position: Position


@dataclass(frozen=True)
class Train:
    """A queued call of `train`."""

    last_step: int


@dataclass(frozen=True)
class Save:
    """A queued call of `save`."""

    reply: Port[SaveResult]
    directory: Path


@dataclass(frozen=True)
class Trace:
    """A queued call of `profile`."""

    reply: Port[None]
    rundir: RunDir
    request: ProfileRequest


class DeliverSignals:
    """A queued call of `deliver_signals`."""


class Release:
    """A queued call of `release`."""


class LoopActor(WorkerActor):
    """Takes the controller's calls for the `Loop` in this process, which carries them out."""

    here: "LoopActor | None" = None
    """This process's actor, until a `Loop` takes it."""
    steps_done: int | None = None
    """How many steps the `Loop` of this process has finished. It is None until a loop starts."""

    def __init__(self, reports: Port[Report | None], events: Port[LoopEvent]) -> None:
        self.reports = reports
        self.events = events
        self.rank = current_rank().rank
        self.workers = current_rank().extent.nelements
        self.calls: SimpleQueue[Restore | Train | Save | Trace | DeliverSignals | Release]
        self.calls = SimpleQueue()
        LoopActor.here = self

    @endpoint
    def restore(self, source: Path | Snapshot | None, position: Position) -> None:
        self.calls.put(Restore(source, position))

    @endpoint
    def train(self, last_step: int) -> None:
        self.calls.put(Train(last_step))

    @endpoint(explicit_response_port=True)
    def save(self, reply: Port[SaveResult], directory: Path) -> None:
        self.calls.put(Save(reply, directory))

    @endpoint(explicit_response_port=True)
    def profile(self, reply: Port[None], rundir: RunDir, request: ProfileRequest) -> None:
        self.calls.put(Trace(reply, rundir, request))

    @endpoint
    def deliver_signals(self) -> None:
        """The state is saved, so let the script's handlers have the signals that were deferred."""
        self.calls.put(DeliverSignals())

    @endpoint
    def release(self) -> None:
        """End the loop, so that the script goes on with the code that follows it."""
        self.calls.put(Release())
