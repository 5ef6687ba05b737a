"""Restores, saves, snapshots and reports for one worker, in the built-in trainer and in `Loop`."""

import pickle
import threading
import time
from collections import deque
from collections.abc import Mapping
from concurrent import futures
from pathlib import Path
from typing import Protocol

import torch

from monarch_slurm.actor import Port
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.saver import Saver, SaveRequest
from monarch_slurm.checkpoint.snapshot_store import Snapshot
from monarch_slurm.checkpoint.snapshots import SnapshotPlan, SnapshotReader, SnapshotSlots
from monarch_slurm.checkpoint.staging import Stager, StatePath, Tensors
from monarch_slurm.checkpoint.storage import CheckpointReader, Reader, ShardFile
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.worker.protocol import (
    Report,
    SaveFailed,
    SaveResult,
    ShardWritten,
    SnapshotKept,
    SnapshotResult,
)

_RECENT_REPORTS = 12


class Stateful(Protocol):
    """Everything that one rank needs in order to resume."""

    def capture(self) -> Tensors:
        """Return the live tensors that this rank is to save."""

    def restore(self, reader: Reader) -> None:
        """Load this rank's state, whatever layout saved it."""


class WorkerState:
    """Moves one rank's `Stateful` to and from storage, and tells the controller of its progress.

    It lasts for one generation. Call it only from the thread that trains, between steps.
    """

    def __init__(
        self, stateful: Stateful, layout: ParallelDims, rank: int, reports: Port[Report | None]
    ) -> None:
        self.recent: deque[Report] = deque(maxlen=_RECENT_REPORTS)
        """The latest reports. They go with the state, as the controller may die before it logs."""
        self.reporting_rank = 0
        self.staged = threading.Event()
        """Set once the last save or snapshot has its own copy of the state."""
        self.staged.set()
        self._saver: Saver | None = None
        self._stateful = stateful
        self._layout = layout
        self._rank = rank
        self._reports = reports
        self._has_snapshots = False
        self._writing: list[futures.Future[ShardFile | None]] = []

    def report(self, report: Report) -> None:
        self.recent.append(report)
        if self._rank == self.reporting_rank:
            self._reports.send(report)

    def restore(self, source: Path | Snapshot) -> None:
        """Load the state from a checkpoint's folder or from a memory snapshot."""
        if isinstance(source, Snapshot):
            self._stateful.restore(SnapshotReader(source, self._layout, self._rank))
            self.recent.extend(pickle.loads(source.first.reports))
        else:
            self._stateful.restore(CheckpointReader(source))

    def prepare_to_save(
        self, stager: Stager, device: torch.device, savers: int, plan: SnapshotPlan | None
    ) -> None:
        """Set up staging ahead of the first save, for a state whose tensors keep their shapes.

        The first `savers` replicas share out the writing. With a plan, the staging buffers belong
        to the node's agent, and every save is also a snapshot.
        """
        slots = SnapshotSlots(plan, self._rank, self._layout, savers, stager) if plan else None
        self._has_snapshots = plan is not None
        writes = self._layout.replica_of(self._rank) < savers
        self._saver = Saver(stager, self._rank, device, slots, writes=writes)

    def save(
        self,
        reply: Port[SaveResult],
        directory: Path,
        position: Position,
        checksums: Mapping[StatePath, int],
    ) -> None:
        """Start to write this rank's file, and reply from the background once that has ended.

        The state must not change until `staged` is set.
        """

        def answer(writing: futures.Future[ShardFile | None]) -> None:
            if error := writing.exception():
                reply.send(SaveFailed(str(error) if isinstance(error, OSError) else repr(error)))
            elif shard := writing.result():
                reply.send(ShardWritten(pickle.dumps(shard), position))
            else:
                reply.send(None)

        saver = self._capture()
        self._writing = [saver.save(directory, self._request(position, checksums))]
        self.staged = saver.copied
        self._writing[0].add_done_callback(answer)

    def snapshot(
        self,
        reply: Port[SnapshotResult],
        position: Position,
        checksums: Mapping[StatePath, int],
        began: float,
    ) -> None:
        """Like `save`, but into memory only. Its cost counts from the thread time `began`."""
        saver = self._capture()
        keeping = saver.snapshot(self._request(position, checksums))
        self.staged = saver.copied
        seconds_so_far = time.thread_time() - began

        def answer(_: object) -> None:
            if error := keeping.exception():
                reply.send(SaveFailed(str(error) or repr(error)))
            else:
                reply.send(SnapshotKept(seconds_so_far + keeping.result()))

        keeping.add_done_callback(answer)

    def wait_for_write(self) -> None:
        """Wait until the last save is on disk, or has failed."""
        futures.wait(self._writing)

    def close(self) -> None:
        """The state may change after this. A write that is under way goes on."""
        if self._saver:
            self._saver.close()

    def _capture(self) -> Saver:
        """Point the saver at the current tensors. A script's state may need a new buffer."""
        tensors = self._stateful.capture()
        if not (self._saver and self._saver.stager.follow(tensors)):
            self._saver = Saver(Stager(tensors), self._rank, torch.device("cpu"))
        return self._saver

    def _request(self, position: Position, checksums: Mapping[StatePath, int]) -> SaveRequest:
        reports = [*self.recent] if self._has_snapshots and self._rank == 0 else []
        return SaveRequest(position, pickle.dumps(reports), checksums)
