"""Spreads out the calls to slurmctld of agents that have no controller.

A site's rate limit (`rl_enable`) by default allows a user 30 calls, and then two a second. If all
agents asked at once, the one call that requeues the job would wait behind the others.
"""

from collections.abc import Iterable

_HEAD_START_SECONDS = 10
_SECONDS_PER_NODE = 1


def stagger_seconds(node: int, alive: Iterable[int]) -> float:
    """How long `node` lets others go first. The lowest node that is alive does not wait.

    The others still get a turn, because the lowest may be unable to reach slurmctld.
    """
    if any(other < node for other in alive):
        return _HEAD_START_SECONDS + node * _SECONDS_PER_NODE
    return 0
