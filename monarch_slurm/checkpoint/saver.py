"""Stages one rank's shard in the background, and from there writes it or keeps it as a snapshot."""

import itertools
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.snapshots import SnapshotSlots
from monarch_slurm.checkpoint.staging import Stager, StatePath, checksum
from monarch_slurm.checkpoint.storage import ShardFile, write_shard


@dataclass(frozen=True)
class SaveRequest:
    position: Position
    reports: bytes = b""
    checksums: Mapping[StatePath, int] = field(default_factory=dict)
    """That the copies must have, where known."""


class Saver:
    """The state must not change between a request and the return of `wait_for_copy`."""

    def __init__(
        self,
        stage: Stager,
        rank: int,
        device: torch.device,
        slots: SnapshotSlots | None = None,
        *,
        writes: bool = True,
    ) -> None:
        self.stage = stage
        self._rank = rank
        self._writes = writes
        """If not, another replica writes the same, and a save is only a snapshot here."""
        self._slots = slots
        self._next_buffer = (
            slots.next_buffer if slots else itertools.repeat(stage.own_buffer()).__next__
        )
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._writer = ThreadPoolExecutor(1, "checkpoint writer")
        self.copied = threading.Event()
        """Set once the latest request has its own copy of the state."""
        self.copied.set()

    def save(self, directory: Path, staging: SaveRequest) -> Future[ShardFile | None]:
        """Copy the state and write it. The copy waits until the previous request has ended."""

        def write() -> ShardFile | None:
            copies = self._copy(copied, staging)[0]
            sealing = self._slots.seal(staging.position, staging.reports) if self._slots else None
            try:
                if self._writes:
                    return write_shard(self.stage.chunks, copies, directory, self._rank)
                return None
            except OSError as error:
                raise OSError(f"rank {self._rank}: {error}") from error
            finally:
                if sealing:
                    sealing.exception()  # a lost buddy is reported by others

        copied = self._begin()
        return self._writer.submit(write)

    def snapshot(self, staging: SaveRequest) -> Future[float]:
        """Ready when the buddy has it too, with the seconds that it took from training."""

        def keep() -> float:
            assert self._slots
            seconds = self._copy(copied, staging)[1]
            self._slots.seal(staging.position, staging.reports).get()
            # On CPU, sending and receiving compete with training for the cores.
            return seconds * (3 if self._slots.has_buddy and not self._stream else 1)

        copied = self._begin()
        return self._writer.submit(keep)

    def wait_for_copy(self) -> None:
        self.copied.wait()

    def close(self) -> None:
        """The state may change after this. A write that is under way goes on."""
        self.wait_for_copy()
        self._writer.shutdown(wait=False)

    def _begin(self) -> threading.Event:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        self.copied = threading.Event()
        return self.copied

    def _copy(
        self, copied: threading.Event, staging: SaveRequest
    ) -> tuple[list[torch.Tensor], float]:
        try:
            copies = self.stage.views_of(self._next_buffer())
            clock = time.perf_counter if self._stream else time.thread_time
            began = clock()
            self.stage.copy_to(copies, self._stream)
            seconds, began = clock() - began, time.thread_time()
        finally:
            copied.set()
        for chunk, copy in zip(self.stage.chunks, copies, strict=True):
            if chunk.path in staging.checksums and checksum(copy) != staging.checksums[chunk.path]:
                name = ".".join(chunk.path)
                raise OSError(f"rank {self._rank}: {name} was corrupted as it was being copied")
        return copies, seconds + (0 if self._stream else time.thread_time() - began)
