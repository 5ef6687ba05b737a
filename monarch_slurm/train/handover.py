"""Copies the state to replicas that join, shard to shard, while the others compute a step."""

import torch
import torch.distributed as dist

from monarch_slurm import compat
from monarch_slurm.train.learner import TrainEngine
from monarch_slurm.train.quorum import AbortableCommunicator
from monarch_slurm.train.team import PeerFailedError


def copy_state_to_joiners(learner: TrainEngine, joining: list[int]) -> None:
    """A joining replica returns with the whole state, or raises on all its ranks."""
    team = learner.team
    assert isinstance(team, AbortableCommunicator)
    for turn, replica in enumerate(joining, start=1):
        donor = team.working[-turn % len(team.working)]
        if team.replica == donor:
            team.donate(
                [compat.local_tensor(tensor) for tensor in learner.state.tensors().values()],
                replica,
            )
        elif team.replica == replica:
            _receive(learner, team, donor)


def _receive(learner: TrainEngine, team: AbortableCommunicator, donor: int) -> None:
    failures = torch.zeros(1, device=learner.device)
    try:
        learner.state.restore(
            lambda state: team.receive(map(compat.local_tensor, state.values()), donor)
        )
    except PeerFailedError:
        failures += 1
    dist.all_reduce(failures)
    if failures.item():
        raise PeerFailedError
