"""The workers of a generation, as the step sees them: who has which samples, and how all agree.

Completes a rank's gradients after the backward passes: their sum and their norm.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from monarch_slurm import compat
from monarch_slurm.parallel.mesh import WorkerMesh
from monarch_slurm.recipe.parallel_dims import ParallelDims


class PeerFailedError(Exception):
    """The generation has ended. No replica that lives on has got past the point where it arose."""


class IncompleteVoteError(RuntimeError):
    """A vote's all-reduce ended without an error, but its sums are not those of all ranks."""


class Communicator:
    """Here all are in one process group, and stand or fall together. See also Quorum."""

    is_apart = False
    """Whether each replica has a default process group of its own."""

    def __init__(self, layout: ParallelDims, rank: int, across: DeviceMesh | None = None) -> None:
        self.layout, self.rank = layout, rank
        """Of the replicas that are present."""
        self.replica, self.place = divmod(rank, layout.per_replica)
        self.working = list(range(layout.replicate))
        """The replicas that have samples in this step. One that is just joining has none."""
        self._across = across

    def add_up(self, flat: Tensor) -> None:
        """In place, over the ranks at this place in each replica. A vote must follow."""
        if self._across:
            dist.all_reduce(flat, group=self._across.get_group())

    def vote(self, flat: Tensor) -> Tensor:
        """The sum over all ranks. Either all ranks that live on get it, or none does."""
        dist.all_reduce(flat)
        return flat

    def take_stall(self) -> float:
        """The seconds for which the last step has waited for replicas to join."""
        return 0.0


_BUCKET_BYTES = 64 * 1024 * 1024


class Gradients:
    def __init__(self, model: nn.Module, groups: WorkerMesh) -> None:
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._copies = [groups.layout.per_replica // _parts(p) for p in self._parameters]
        shards = groups.along("shard")
        self._shards = shards.get_group() if shards else None

    def of_replica(self) -> list[Tensor]:
        """This rank's parts of its replica's gradients. A missing one counts as zero."""
        gradients = []
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(compat.local_tensor(parameter.grad))
        if self._shards:  # FSDP has summed all but the scalars, which it cannot shard
            scalars = [gradient for gradient in gradients if gradient.dim() == 0]
            sum_with(partial(dist.all_reduce, group=self._shards), scalars)
        return gradients

    def own_square(self, gradients: list[Tensor]) -> Tensor:
        """This rank's term of the squared norm, which its replica's ranks add up to."""
        by_copies = defaultdict(list)
        for copies, gradient in zip(self._copies, gradients, strict=True):
            by_copies[copies].append(gradient)
        terms = [
            torch.nn.utils.get_total_norm(group, foreach=True).float().square() / copies
            for copies, group in by_copies.items()
        ]
        return sum(terms[1:], terms[0])


def _parts(parameter: Tensor) -> int:
    if not isinstance(parameter, DTensor):
        return 1
    sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def sum_with(add_up: Callable[[Tensor], object], gradients: list[Tensor]) -> None:
    """In place, and in a fixed order. torch's DDP changes it after a step, so resumes inexactly."""
    for bucket in buckets(gradients):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            add_up(bucket[0].view(-1))
            continue
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        add_up(flat)
        parts = flat.split([gradient.numel() for gradient in bucket])
        compat.foreach_copy_(
            bucket, [part.view_as(old) for part, old in zip(parts, bucket, strict=True)]
        )


def buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket, size = [], 0
    for tensor in tensors:
        if tensor.nbytes >= _BUCKET_BYTES // 8:  # not worth copying
            yield [tensor]
            continue
        bucket.append(tensor)
        size += tensor.nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket
