"""The workers of a generation, as the step sees them: who has which samples, and how all agree."""

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from monarch_slurm.recipe.layout import ParallelDims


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
