"""A worker's record of votes, by which the controller settles one that a failure cut short.

A rank that has completed a vote knows that all ranks had entered it. So the controller halts every
survivor, asks each for its last vote, and tells all the latest. The functions run on threads of
their own, while the step waits.

An aborted RCCL kernel runs on with whatever its buffers hold, and its peers' collectives then
complete with wrong sums. So no rank aborts before `settle_votes`, by which time
all have been halted and accept no more results.

The process groups between replicas, on a thread of their own so that they can be left behind.

A gloo collective cannot be interrupted. The thread stays in it until a peer's socket closes or the
time is up, and then lets go of the groups, which frees the peers that still wait.

A team of replicas that live apart. Any wait for the others ends when the controller says so.

Copies the state to replicas that join, shard to shard, while the others compute a step.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import astuple, dataclass
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from monarch_slurm import compat
from monarch_slurm.actor import tag_exception
from monarch_slurm.checkpoint.staging import bytes_of
from monarch_slurm.fault_points import FaultPoint, reach
from monarch_slurm.parallel.grad_sync import (
    Communicator,
    IncompleteVoteError,
    PeerFailedError,
    buckets,
)
from monarch_slurm.train.step import TrainEngine
from monarch_slurm.worker.flight_recorder import GroupId, GroupProgress
from monarch_slurm.worker.protocol import ReplicaRendezvous

VoteNumber: TypeAlias = tuple[int, int]
"""The generation, and the count within it."""


class Vote(NamedTuple):
    number: VoteNumber
    sums: list[float]


class VoteLog:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.last = Vote((0, 0), [])
        self.halted_below = self.settled_below = 0
        """Generations."""


VOTE_LOG = VoteLog()


def halt_votes(generation: int) -> VoteNumber:
    """From now on, earlier generations complete no vote by themselves."""
    with VOTE_LOG.changed:
        VOTE_LOG.halted_below = max(VOTE_LOG.halted_below, generation)
        VOTE_LOG.changed.notify_all()
        return VOTE_LOG.last.number


def last_vote() -> Vote:
    return VOTE_LOG.last


def settle_votes(generation: int, latest: Vote | None) -> None:
    """None if all survivors had the same last vote."""
    with VOTE_LOG.changed:
        if generation == VOTE_LOG.halted_below:  # else a later generation has asked anew
            VOTE_LOG.last, VOTE_LOG.settled_below = latest or VOTE_LOG.last, generation
            VOTE_LOG.changed.notify_all()


def wait_until_settled(generation: int) -> None:
    """Returns when every surviving rank of this generation is known to be halted."""
    with VOTE_LOG.changed:
        VOTE_LOG.changed.wait_for(lambda: VOTE_LOG.settled_below > generation)


_TIMEOUT = timedelta(days=1)
"""The longest that replicas wait for each other, whatever `recovery.hang_timeout` allows."""


class AbortableGroups:
    def __init__(self, device: torch.device) -> None:
        self.groups: dict[str, Any] = {}
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "courier")
        self._last: Future[None] | None = None
        self._is_abandoned = False

    def connect(self, place: tuple[str, int], seats: dict[str, tuple[int, int]]) -> None:
        """In the background. `seats` has this rank's number and the size, by the group's name."""

        def connect() -> None:
            store = dist.TCPStore(*place, timeout=_TIMEOUT)
            for name, (rank, size) in seats.items():
                own = dist.PrefixStore(name, store)
                if self._stream:
                    self.groups[name] = compat.nccl_process_group(own, rank, size, _TIMEOUT)
                else:
                    self.groups[name] = dist.ProcessGroupGloo(own, rank, size, _TIMEOUT)

        self.submit(connect)

    def submit(self, work: Callable[[], object]) -> Future[None]:
        """It follows what the device has been given so far, and fails if earlier work has."""
        given = torch.cuda.current_stream().record_event() if self._stream else None
        earlier = self._last

        def carry_out() -> None:
            if earlier:
                earlier.result()
            if self._is_abandoned:
                raise ConnectionAbortedError
            if not (self._stream and given):
                work()
                return
            torch.cuda.set_device(self._device)
            given.synchronize()  # on the host, so that a stuck GPU shows as work that never starts
            with torch.cuda.stream(self._stream):
                work()
                self._stream.synchronize()

        self._last = self._thread.submit(carry_out)
        return self._last

    @property
    def is_idle(self) -> bool:
        return self._last is None or self._last.done()

    def abandon(self) -> None:
        """Returns at once. On RCCL, work in flight may then give other ranks garbage."""
        if self._is_abandoned:
            return
        self._is_abandoned, self._last = True, None
        for group in list(self.groups.values()) if self._stream else ():
            threading.Thread(target=_abort, args=(group,), daemon=True).start()
        self._thread.submit(self.groups.clear)
        self._thread.shutdown(wait=False)


def _abort(group: Any) -> None:
    """It may never return. The controller's deadline then restarts all workers."""
    with contextlib.suppress(RuntimeError):
        group.abort()


_VERDICT_SECONDS = 60
"""On top of the heartbeat timeout. If the controller has seen no failure by then, this is one."""
_DISTINCT_COUNTS = 251
"""Small enough that the counts of 65,536 ranks add up exactly in float32."""


@dataclass
class _Counts:
    enqueued: int = 0
    started: int = 0
    completed: int = 0


class AbortableCommunicator(Communicator):
    is_apart = True

    def __init__(self, muster: ReplicaRendezvous, rank: int, device: torch.device) -> None:
        super().__init__(muster.layout, rank)
        self._muster, self._device = muster, device
        self._sums, self._votes, self._stall = _Counts(), _Counts(), 0.0
        self._is_joining = True
        self._peers = self._all = "all"
        seats = {self._all: (rank, self.layout.workers)}
        if self.layout.per_replica > 1:
            self._peers = f"place{self.place}"
            seats[self._peers] = (self.replica, self.layout.replicate)
        self._courier = AbortableGroups(device)
        self._courier.connect(muster.store, seats)

    def progress(self) -> dict[GroupId, GroupProgress]:
        """Of the collectives between replicas, whose groups the flight recorder cannot name."""
        ranks = (*range(self.layout.workers),)
        peers = ranks[self.place :: self.layout.per_replica]
        return {
            GroupId("the replicas' votes", ranks): GroupProgress(*astuple(self._votes)),
            GroupId("the replicas' sums", peers): GroupProgress(*astuple(self._sums)),
        }

    def close(self) -> None:
        """Returns at once. Work that is still in flight is aborted once all ranks are halted."""
        if self._courier.is_idle:
            self._courier.abandon()
        else:
            threading.Thread(target=self._abort_when_settled, daemon=True).start()

    def add_up(self, flat: Tensor) -> None:
        if self.layout.replicate > 1:
            self._all_reduce(self._sums, self._peers, flat)

    def vote(self, flat: Tensor) -> Tensor:
        turn, ranks = self._votes.enqueued + 1, self.layout.workers
        number = (self._muster.generation, turn)
        sums: list[float] = []
        # Each rank adds a count beside every value, since a collective may be cut short in parts.
        # The count differs from vote to vote, so that the remains of an earlier one cannot pass.
        count = 1 + turn % _DISTINCT_COUNTS
        values = flat.to(torch.promote_types(flat.dtype, torch.float32))
        ballot = torch.stack([values, torch.full_like(values, count)], dim=1)

        def check() -> None:
            pairs = ballot.tolist()
            if any(counted != count * ranks for _, counted in pairs):
                error = IncompleteVoteError(
                    f"A vote has ended, but not all {ranks} ranks are in it."
                )
                tag_exception(error, lost_peer=True)
                raise error
            sums.extend(total for total, _ in pairs)
            reach(FaultPoint.VOTE_RECEIVED, self)

        try:
            self._all_reduce(self._votes, self._all, ballot, check)
            with VOTE_LOG.changed:
                if self._is_halted():
                    raise PeerFailedError
                VOTE_LOG.last = Vote(number, sums)
            reach(FaultPoint.VOTE_RECORDED, self)
            return ballot[:, 0].to(flat.dtype)
        except PeerFailedError:
            return flat.new_tensor(self._verdict_on(number))

    def take_stall(self) -> float:
        stall, self._stall, self._is_joining = self._stall, 0.0, False
        return stall

    def donate(self, tensors: list[Tensor], replica: int) -> None:
        """In the background. They cannot change meanwhile, since the receiver has yet to vote."""
        parts = self._transfer_buckets(tensors)

        def send() -> None:
            for bucket in parts:
                flat = torch.cat([bytes_of(tensor).to(self._device) for tensor in bucket])
                self._courier.groups[self._peers].send([flat], replica, 0).wait()
                reach(FaultPoint.STATE_BUCKET_SENT, self)

        self._courier.submit(send)

    @torch.no_grad()
    def receive(self, tensors: Iterable[Tensor], replica: int) -> None:
        for bucket in self._transfer_buckets(tensors):
            sizes = [tensor.nbytes for tensor in bucket]
            flat = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device)
            self._perform(lambda: self._courier.groups[self._peers].recv([flat], replica, 0).wait())  # noqa: B023
            for tensor, part in zip(bucket, flat.split(sizes), strict=True):
                tensor.copy_(part.clone().view(tensor.dtype).view(tensor.shape))

    def _transfer_buckets(self, tensors: Iterable[Tensor]) -> list[list[Tensor]]:
        parts = list(buckets(tensors))
        reach(FaultPoint.STATE_TRANSFER_START, self, parts)
        return parts

    def _is_halted(self) -> bool:
        return VOTE_LOG.halted_below > self._muster.generation

    def _all_reduce(
        self, counts: _Counts, group: str, flat: Tensor, check: Callable[[], None] = lambda: None
    ) -> None:
        def work() -> None:
            counts.started += 1
            if counts is self._sums:
                reach(FaultPoint.REPLICA_ALL_REDUCE, self, self._courier.groups[group], flat)
            self._courier.groups[group].allreduce([flat]).wait()
            check()

        counts.enqueued += 1
        self._perform(work)
        counts.completed += 1

    def _perform(self, work: Callable[[], object]) -> None:
        """`work` may go on after a halt, so it must write only to tensors that are then dropped."""
        began = time.perf_counter()
        with VOTE_LOG.changed:
            if self._is_halted():
                self._give_up()
            (done := self._courier.submit(work)).add_done_callback(_wake)
            VOTE_LOG.changed.wait_for(lambda: done.done() or self._is_halted())
            if self._is_halted():
                self._give_up()
            if error := done.exception():
                patience = self._muster.heartbeat_timeout + _VERDICT_SECONDS
                if VOTE_LOG.changed.wait_for(self._is_halted, patience):
                    self._give_up()
                raise error
        self._stall += (time.perf_counter() - began) * self._is_joining

    def _give_up(self) -> NoReturn:
        reach(FaultPoint.COLLECTIVE_LEAVE, VOTE_LOG.changed)
        self._abort_when_settled()
        raise PeerFailedError

    def _abort_when_settled(self) -> None:
        wait_until_settled(self._muster.generation)
        self._courier.abandon()

    def _verdict_on(self, number: VoteNumber) -> list[float]:
        with VOTE_LOG.changed:
            wait_until_settled(self._muster.generation)
            if VOTE_LOG.last.number != number:
                self._give_up()
            return VOTE_LOG.last.sums


def _wake(_: Future[None]) -> None:
    with VOTE_LOG.changed:
        VOTE_LOG.changed.notify_all()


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
