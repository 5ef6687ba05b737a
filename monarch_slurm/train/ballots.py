"""A worker's record of votes, by which the controller settles one that a failure cut short.

A rank that has completed a vote knows that all ranks had entered it. So the controller halts every
survivor, asks each for its last vote, and tells all the latest. The functions run on threads of
their own, while the step waits.

An aborted RCCL kernel runs on with whatever its buffers hold, and its peers' collectives then
complete with wrong sums. So no rank aborts before `settle`, by which time all have been halted and
accept no more results.
"""

import threading
from typing import NamedTuple, TypeAlias

VoteNumber: TypeAlias = tuple[int, int]
"""The generation, and the count within it."""


class Vote(NamedTuple):
    number: VoteNumber
    sums: list[float]


class Ballots:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.last = Vote((0, 0), [])
        self.halted_below = self.settled_below = 0
        """Generations."""


BALLOTS = Ballots()


def halt(generation: int) -> VoteNumber:
    """From now on, earlier generations complete no vote by themselves."""
    with BALLOTS.changed:
        BALLOTS.halted_below = max(BALLOTS.halted_below, generation)
        BALLOTS.changed.notify_all()
        return BALLOTS.last.number


def last_vote() -> Vote:
    return BALLOTS.last


def settle(generation: int, latest: Vote | None) -> None:
    """None if all survivors had the same last vote."""
    with BALLOTS.changed:
        if generation == BALLOTS.halted_below:  # else a later generation has asked anew
            BALLOTS.last, BALLOTS.settled_below = latest or BALLOTS.last, generation
            BALLOTS.changed.notify_all()


def wait_until_settled(generation: int) -> None:
    """Returns when every surviving rank of this generation is known to be halted."""
    with BALLOTS.changed:
        BALLOTS.changed.wait_for(lambda: BALLOTS.settled_below > generation)
