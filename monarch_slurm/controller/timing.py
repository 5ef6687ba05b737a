"""The controller's clock and timeouts. Both are passed in, so that tests need not wait."""

import time
from dataclasses import dataclass
from queue import Empty, Queue
from typing import TypeVar

from monarch_slurm.rundir import clock

T = TypeVar("T")


class Clock:
    """Real time. `now` is monotonic, and `timestamp` is by the file server's clock."""

    def now(self) -> float:
        return time.monotonic()

    def timestamp(self) -> float:
        return clock.now()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def take(self, queue: Queue[T], timeout: float) -> T | None:
        """Return the next item, or None on a timeout. SimpleQueue can hang on tiny timeouts."""
        try:
            return queue.get(timeout=timeout)
        except Empty:
            return None


@dataclass(frozen=True)
class Timeouts:
    """How many seconds the controller waits for things, where the recipe does not say."""

    controller_stuck: float = 900
    """If the controller's loop is stuck for this long, the agents replace the controller."""
    unmeasured: float = 600
    """The limit for work not yet timed: a job's first start, first step, validation or save."""
    shortest_hang: float = 30
    longest_hang: float = 3600
    """The most that the hang limit grows to when a suspected hang recurs."""
    regroup: float = 60
    """The time that healthy replicas get to make their first step together after a failure."""
    same_error_elsewhere: float = 3
    """The wait for other nodes to raise the same error, before one node is blamed for it."""
    signal_handler: float = 120
    """The time that user code with a SIGTERM handler gets to save and exit, if the job lasts."""
    signal_spread: float = 2
    """How much later than a worker the controller may hear that Slurm has signalled the job."""
    requeue: float = 3
    """The time reserved at the end of a job, since only a running job can requeue itself."""
