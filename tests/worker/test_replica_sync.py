"""Votes between replicas, with the process group replaced by one that acts as RCCL does.

gloo raises when a peer has gone. An aborted RCCL kernel instead passes on whatever its buffers
hold, so a neighbour's all-reduce completes without an error and with wrong sums.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from monarch_slurm.parallel.communicator import PeerFailedError
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.worker import replica_sync
from monarch_slurm.worker.protocol import ReplicaRendezvous
from monarch_slurm.worker.replica_sync import AbortableCommunicator, AbortableGroups
from tests.support.runs import wait_until

RANKS = 3


class Group:
    """Its all-reduce adds what `from_peers` makes of this rank's tensor."""

    def __init__(self):
        self.from_peers = lambda own: own * (RANKS - 1)
        self.entered, self.may_complete = threading.Event(), threading.Event()
        self.may_complete.set()

    def allreduce(self, tensors):
        self.entered.set()
        self.may_complete.wait()
        tensors[0] += self.from_peers(tensors[0].clone())
        return SimpleNamespace(wait=lambda: None)


@pytest.fixture
def rank(monkeypatch):
    """Rank 0 in generation 1. It notes how far the votes were settled whenever it aborts."""
    record, group, aborts = replica_sync.VoteLog(), Group(), []
    monkeypatch.setattr(replica_sync, "VOTE_LOG", record)
    monkeypatch.setattr(AbortableGroups, "connect", lambda self, *_: self.groups.update(all=group))
    monkeypatch.setattr(AbortableGroups, "abort", lambda _: aborts.append(record.settled_below))
    comm = AbortableCommunicator(
        ReplicaRendezvous(1, ParallelDims(RANKS, 1), ("", 0), 0), 0, torch.device("cpu")
    )
    with ThreadPoolExecutor(1) as step:
        yield SimpleNamespace(comm=comm, group=group, record=record, aborts=aborts, step=step)
        group.may_complete.set()
        replica_sync.halt_votes(9)
        replica_sync.settle_votes(9, None)


def is_waiting(record):
    return bool(record.changed._waiters)


def test_a_whole_vote_gives_the_sums_in_the_callers_dtype(rank):
    for dtype in (torch.float32, torch.float64, torch.bfloat16) * 100:
        sums = rank.comm.vote(torch.tensor([1.0, 2.0], dtype=dtype))
        assert (sums.tolist(), sums.dtype) == ([3, 6], dtype)
    assert rank.record.last == ((1, 300), [3, 6])


@pytest.mark.parametrize("garbage", ["one rank is missing", "one sum is short", "the last vote's"])
def test_a_vote_that_completes_with_garbage_is_neither_applied_nor_passed_on(rank, garbage):
    earlier = []
    rank.group.from_peers = lambda own: earlier.append(own * 2) or own * 2
    rank.comm.vote(torch.ones(4))
    rank.group.from_peers = {
        "one rank is missing": lambda own: own,
        "one sum is short": lambda own: torch.cat([own[:1], own[1:] * 2]),
        "the last vote's": lambda own: earlier[0],
    }[garbage]
    voting = rank.step.submit(rank.comm.vote, torch.full((4,), 5.0))
    wait_until(
        lambda: voting.done() or (rank.comm._groups._last.done() and is_waiting(rank.record))
    )
    assert replica_sync.halt_votes(2) == (1, 1)
    replica_sync.settle_votes(2, None)
    with pytest.raises(PeerFailedError):
        voting.result()


def test_garbage_gives_way_to_the_vote_that_another_rank_completed(rank):
    rank.group.from_peers = lambda own: own
    voting = rank.step.submit(rank.comm.vote, torch.ones(1))
    wait_until(lambda: voting.done() or (rank.group.entered.is_set() and is_waiting(rank.record)))
    replica_sync.halt_votes(2)
    replica_sync.settle_votes(2, replica_sync.Vote((1, 1), [3.0]))
    assert voting.result().tolist() == [3]


def test_garbage_is_an_error_if_the_controller_sees_no_failure(rank, monkeypatch):
    monkeypatch.setattr(replica_sync, "_HALT_WAIT_SECONDS", 0)
    rank.group.from_peers = lambda own: own
    with pytest.raises(RuntimeError, match="not all 3 ranks"):
        rank.comm.vote(torch.ones(1))


@pytest.mark.parametrize("collective", ["vote", "all_reduce"])
def test_a_halted_rank_aborts_only_once_all_ranks_are_halted(rank, collective):
    rank.group.may_complete.clear()
    waiting = rank.step.submit(getattr(rank.comm, collective), torch.ones(1))
    rank.group.entered.wait()
    replica_sync.halt_votes(2)
    wait_until(lambda: rank.aborts or is_waiting(rank.record))
    replica_sync.settle_votes(2, None)
    with pytest.raises(PeerFailedError):
        waiting.result()
    assert set(rank.aborts) == {2}


def test_closing_does_not_abort_a_copy_that_a_joining_rank_may_still_accept(rank):
    rank.group.may_complete.clear()
    rank.group.send = lambda tensors, *_: SimpleNamespace(wait=rank.group.may_complete.wait)
    rank.comm.send_state([torch.ones(1)], 1)
    rank.comm.close()
    replica_sync.halt_votes(2)
    assert rank.aborts == []
    replica_sync.settle_votes(2, None)
    assert wait_until(lambda: rank.aborts) == [2]


def test_closing_with_nothing_in_flight_frees_the_groups_at_once(rank):
    rank.comm.vote(torch.ones(1))
    rank.comm.close()
    assert rank.aborts == [0]


def test_a_vote_counts_as_started_only_once_the_collective_thread_has_got_to_it(rank):
    """That thread waits for the device, so this is how a stuck GPU shows between replicas."""

    def counts():
        votes = next(own for group, own in rank.comm.progress().items() if "votes" in group.name)
        return votes.enqueued, votes.started, votes.completed

    device_is_ready = threading.Event()
    rank.group.may_complete.clear()
    rank.comm._groups.submit(lambda: device_is_ready.wait(60))
    voting = rank.step.submit(rank.comm.vote, torch.ones(1))
    wait_until(lambda: is_waiting(rank.record))
    assert counts() == (1, 0, 0)
    device_is_ready.set()
    rank.group.entered.wait()
    assert counts() == (1, 1, 0)
    rank.group.may_complete.set()
    voting.result()
    assert counts() == (1, 1, 1)
