"""Copies a rank's state in the background, then writes it to disk or keeps it as a snapshot."""

import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.snapshots import SnapshotSlots
from monarch_slurm.checkpoint.staging import Stager, StatePath, checksum
from monarch_slurm.checkpoint.storage import ShardFile, write_shard


class Saver:
    """Stages one rank's state on a thread of its own, one request at a time.

    The state must not change between a request and the return of `wait_for_copy`. A request fails
    if a copy differs from its entry in `checksums`. A snapshot keeps the `position` and `reports`.
    """

    def __init__(
        self,
        stager: Stager,
        rank: int,
        device: torch.device,
        slots: SnapshotSlots | None = None,
        *,
        writes: bool = True,
    ) -> None:
        self.stager = stager
        self._rank = rank
        self._writes = writes
        """False if another replica writes this state to disk. A save is then only a snapshot."""
        self._slots = slots
        self._own_buffer = None if slots else stager.own_buffer()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._writer = ThreadPoolExecutor(1, "checkpoint writer")
        self.copied = threading.Event()
        """Set once the latest request has its own copy of the state."""
        self.copied.set()

    def save(
        self,
        directory: Path,
        position: Position,
        reports: bytes,
        checksums: Mapping[StatePath, int],
    ) -> Future[ShardFile | None]:
        """Copy the state and write it. The copy waits until the previous request has ended."""

        def write() -> ShardFile | None:
            copies = self._copy(copied, checksums)[0]
            sealing = self._slots.seal(position, reports) if self._slots else None
            try:
                if self._writes:
                    return write_shard(self.stager.chunks, copies, directory, self._rank)
                return None
            except OSError as error:
                raise OSError(f"rank {self._rank}: {error}") from error
            finally:
                if sealing:
                    sealing.exception()  # ignore an error: the controller notices a lost buddy

        copied = self._begin()
        return self._writer.submit(write)

    def snapshot(
        self, position: Position, reports: bytes, checksums: Mapping[StatePath, int]
    ) -> Future[float]:
        """Copy to this node's memory and its buddy's. The result is the training time lost."""

        def keep() -> float:
            assert self._slots
            seconds = self._copy(copied, checksums)[1]
            self._slots.seal(position, reports).get()
            # On CPU, sending and receiving compete with training for the cores.
            return seconds * (3 if self._slots.has_buddy and not self._stream else 1)

        copied = self._begin()
        return self._writer.submit(keep)

    def wait_for_copy(self) -> None:
        self.copied.wait()

    def close(self) -> None:
        """Wait for the last copy, so that the state may change. A write under way goes on."""
        self.wait_for_copy()
        self._writer.shutdown(wait=False)

    def _begin(self) -> threading.Event:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        self.copied = threading.Event()
        return self.copied

    def _copy(
        self, copied: threading.Event, checksums: Mapping[StatePath, int]
    ) -> tuple[list[torch.Tensor], float]:
        """Stage the state, and return the copies and the seconds that this took from training."""
        try:
            buffer = self._slots.next_buffer() if self._slots else self._own_buffer
            assert buffer
            copies = self.stager.views_of(buffer)
            clock = time.perf_counter if self._stream else time.thread_time
            began = clock()
            self.stager.copy_to(copies, self._stream)
            seconds, began = clock() - began, time.thread_time()
        finally:
            copied.set()
        for chunk, copy in zip(self.stager.chunks, copies, strict=True):
            if chunk.path in checksums and checksum(copy) != checksums[chunk.path]:
                name = ".".join(chunk.path)
                raise OSError(f"rank {self._rank}: {name} was corrupted as it was being copied")
        return copies, seconds + (0 if self._stream else time.thread_time() - began)
