"""Saves one rank's shard in the background."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.checkpoint.shards import Shard, write_shard
from monarch_slurm.checkpoint.staging import Stage, StatePath


class Saver:
    def __init__(
        self, state: Mapping[StatePath, torch.Tensor], rank: int, device: torch.device
    ) -> None:
        self._stage = Stage(state)
        self._rank = rank
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._writer = ThreadPoolExecutor(1, "checkpoint writer")
        self._copied = threading.Event()
        self._copied.set()

    def follow(self, state: Mapping[StatePath, torch.Tensor]) -> bool:
        """Save these tensors from now on, if they fit the buffer."""
        return self._stage.follow(state)

    def save(self, directory: Path) -> Future[Shard]:
        """Return at once. The state must not change until `wait_for_copy` has returned.

        There is one buffer, so the copy waits for the previous save's writing.
        """
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        self._copied = threading.Event()
        return self._writer.submit(self._copy_and_write, directory, self._copied)

    def wait_for_copy(self) -> None:
        self._copied.wait()

    def _copy_and_write(self, directory: Path, copied: threading.Event) -> Shard:
        try:
            self._stage.copy(self._stream)
        finally:
            copied.set()
        return write_shard(self._stage, directory, self._rank)


def saved_or_problem(
    rank: int, position: Position, written: Future[Shard]
) -> tuple[Shard, Position] | str:
    """A rank's answer to the order to save."""
    error = written.exception()
    return f"rank {rank}: {error}" if error else (written.result(), position)
