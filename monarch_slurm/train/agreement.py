"""Compares the state of replicas that should be identical, to find silent corruption."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from monarch_slurm import compat
from monarch_slurm.checkpoint.staging import StatePath, checksum
from monarch_slurm.train.reports import CorruptionError
from monarch_slurm.train.team import Communicator


def compare_replicas(
    state: Mapping[StatePath, Tensor], team: Communicator, device: torch.device
) -> dict[StatePath, int]:
    """The checksums that all agree on. Otherwise every rank raises."""
    sums = torch.stack(
        [checksum(compat.local_tensor(tensor)).to(device) for tensor in state.values()]
    )
    # Odd factors keep any one change visible, and make it matter which tensor has which sum.
    whole = (sums * torch.arange(1, 2 * len(sums), 2, device=device)).sum(dtype=torch.int32)
    ballot = torch.zeros(team.layout.workers, dtype=torch.float64, device=device)
    ballot[team.rank] = whole
    hashes, size = team.vote(ballot).tolist(), team.layout.per_replica
    for place in range(size):
        ranks = [replica * size + place for replica in team.working]
        (usual, count), *others = Counter(hashes[rank] for rank in ranks).most_common()
        if others:
            odd = [rank for rank in ranks if hashes[rank] != usual]
            raise CorruptionError(odd[0] if count > len(odd) else None)
    return dict(zip(state, sums.tolist(), strict=True))
