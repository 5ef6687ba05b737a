"""Checks on a worker's state: comparing replicas, and the audit log of a rehearsal."""

import contextlib
import hashlib
import json
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook

from monarch_slurm import compat
from monarch_slurm.checkpoint.staging import StatePath, bytes_of, checksum, local_shard
from monarch_slurm.parallel.communicator import Communicator
from monarch_slurm.train.dataloader import MicroBatch
from monarch_slurm.worker.protocol import CorruptionError


def compare_replicas(
    state: Mapping[StatePath, Tensor], comm: Communicator, device: torch.device
) -> dict[StatePath, int]:
    """Find silent corruption, by comparing state that should be identical in all replicas.

    Returns each tensor's checksum. If the replicas differ, every rank raises CorruptionError.
    """
    sums = torch.stack(
        [checksum(compat.local_tensor(tensor)).to(device) for tensor in state.values()]
    )
    # Distinct odd factors keep any single change visible, and also detect two swapped sums.
    whole = (sums * torch.arange(1, 2 * len(sums), 2, device=device)).sum(dtype=torch.int32)
    by_rank = torch.zeros(comm.layout.workers, dtype=torch.float64, device=device)
    by_rank[comm.rank] = whole
    hashes = comm.vote(by_rank).tolist()
    for first in comm.layout.ranks_of(0):
        ranks = [comm.layout.peers_of(first)[replica] for replica in comm.working]
        (usual, count), *others = Counter(hashes[rank] for rank in ranks).most_common()
        if others:
            odd = [rank for rank in ranks if hashes[rank] != usual]
            raise CorruptionError(odd[0] if count > len(odd) else None)
    return dict(zip(state, sums.tolist(), strict=True))


class Audit:
    """In a rehearsal, records what a rank trained on, staged and restored, to compare runs."""

    def __init__(self, path: Path, generation: int, *, notes_samples: bool) -> None:
        self._path, self._generation, self._notes_samples = path, generation, notes_samples
        self._read: list[tuple[list[int], int]] = []

    def _write(self, kind: str, step: int, value: object) -> None:
        with self._path.open("a") as file:
            file.write(f"\n{json.dumps([kind, step, value])}")  # a kill may cut a line short

    def note_samples(self, micro_batches: Iterable[MicroBatch]) -> Iterator[MicroBatch]:
        """Pass the micro-batches on, noting their sample numbers and a CRC of their tensors."""
        for micro_batch in micro_batches:
            if self._notes_samples:
                self._read.append((list(micro_batch.numbers), _crc_of(micro_batch.inputs)))
            yield micro_batch

    @contextlib.contextmanager
    def note_first_inputs(self, modules: Sequence[torch.nn.Module]) -> Iterator[None]:
        """Stand in for a script's samples with a CRC of the first tensors that its model gets.

        Later calls in the step get computed tensors, which on a GPU may differ from run to run.
        """
        parts = {id(part) for module in modules for part in module.modules()}

        def note(module: torch.nn.Module, inputs: object) -> None:
            if id(module) in parts and (crc := _crc_of(inputs)):
                self._read.append(([], crc))
                hook.remove()

        with register_module_forward_pre_hook(torch.compiler.disable(note)) as hook:
            yield

    def note_step(self, step: int, loss: float | None) -> None:
        read, self._read = self._read, []
        self._write("samples", step, read)
        self._write("numbers", step, [self._generation, [n for part, _ in read for n in part]])
        if loss is not None:
            self._write("loss", step, loss)

    def note_state(self, kind: str, step: int, state: Iterable[torch.Tensor]) -> None:
        digest = hashlib.sha256()
        for tensor in state:
            digest.update(_bytes_of(tensor))
        self._write(kind, step, digest.hexdigest())


def _crc_of(inputs: object) -> int:
    crc = 0
    for leaf in compat.tree_leaves(inputs):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
            crc = zlib.crc32(_bytes_of(leaf), crc)
    return crc


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return bytes_of(local_shard(tensor)[0]).cpu().numpy().data
