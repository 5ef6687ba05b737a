"""The way to a script's `Loop`: an actor that queues orders for the script's own thread."""

from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from monarch_slurm.actor import Actor, Port, current_rank, endpoint
from monarch_slurm.checkpoint.manifest import FileRecord, Position, find_damage
from monarch_slurm.report.traces import ProfileRequest
from monarch_slurm.rundir import RunDir
from monarch_slurm.train.reports import StepsDone

STEPS_DONE = "monarch_slurm_steps_done"
"""The attribute of a script's exception that tells the controller how far its `Loop` had come."""


@dataclass(frozen=True)
class Restore:
    directory: Path | None
    position: Position


@dataclass(frozen=True)
class Train:
    last_step: int


@dataclass(frozen=True)
class Save:
    reply: Port[Any]
    directory: Path


@dataclass(frozen=True)
class Trace:
    reply: Port[None]
    rundir: RunDir
    request: ProfileRequest


@dataclass(frozen=True)
class DeliverSignals:
    """The state is saved, so the script's handlers may have the signals that were deferred."""


@dataclass(frozen=True)
class Release:
    """The loop is over."""


@dataclass(frozen=True)
class Entered:
    steps: int


@dataclass(frozen=True)
class Left:
    """The script has left its loop by `break`, `return` or an exception, after this step."""

    step: int


@dataclass(frozen=True)
class Signalled:
    """A signal has come that the script has a handler for."""

    rank: int
    name: str


@dataclass(frozen=True)
class Delivered:
    """The script's handlers have returned."""

    rank: int


Order = Restore | Train | Save | Trace | DeliverSignals | Release
News = Entered | Left | Signalled | Delivered


class OrderTaker(Actor):
    """Has the endpoints of the built-in Trainer, so that the controller drives both alike."""

    here: "OrderTaker | None" = None
    steps_done: int | None = None
    """How many steps the `Loop` of this process has finished. It is None until a loop starts."""

    def __init__(self, reports: Port[StepsDone], news: Port[News]) -> None:
        self.reports = reports
        self.news = news
        self.rank = current_rank().rank
        self.workers = current_rank().extent.nelements
        self.orders: SimpleQueue[Order] = SimpleQueue()
        OrderTaker.here = self

    @endpoint
    def verify(self, directory: Path, records: list[FileRecord]) -> str | None:
        return find_damage(directory, records[self.rank :: self.workers])

    @endpoint
    def restore(self, directory: Path | None, position: Position) -> None:
        self.orders.put(Restore(directory, position))

    @endpoint
    def train(self, last_step: int) -> None:
        self.orders.put(Train(last_step))

    @endpoint(explicit_response_port=True)
    def save(self, reply: Port[Any], directory: Path) -> None:
        self.orders.put(Save(reply, directory))

    @endpoint(explicit_response_port=True)
    def profile(self, reply: Port[None], rundir: RunDir, request: ProfileRequest) -> None:
        self.orders.put(Trace(reply, rundir, request))

    @endpoint
    def deliver_signals(self) -> None:
        self.orders.put(DeliverSignals())

    @endpoint
    def release(self) -> None:
        self.orders.put(Release())
