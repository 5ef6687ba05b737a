"""A worker's record of votes, by which the controller settles one that a failure cut short.

A rank that has completed a vote knows that all ranks had entered it. So the controller halts every
survivor, asks each for its last vote, and tells all the latest. The functions run on threads of
their own, while the step waits.

An aborted RCCL kernel runs on with whatever its buffers hold, and its peers' collectives then
complete with wrong sums. So no rank aborts before `settle_votes`, by which time all have been halted and
accept no more results.
"""

import threading
from typing import NamedTuple, TypeAlias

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
