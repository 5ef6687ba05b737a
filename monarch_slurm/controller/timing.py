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
        """Return the next item, or None. A SimpleQueue would not do: a tiny timeout can hang it."""
        try:
            return queue.get(timeout=timeout)
        except Empty:
            return None


@dataclass(frozen=True)
class Timeouts:
    """How many seconds the controller waits for things, where the recipe does not say."""

    controller_stuck: float = 900
    """If the controller's loop stands still for so long, the agents replace the controller."""
    unmeasured: float = 600
    """For what has not been timed yet: a job's first start, first step, validation or save."""
    shortest_hang: float = 30
    longest_hang: float = 3600
    """How far the limit grows while a supposed hang recurs."""
    regroup: float = 60
    """For healthy replicas to make their first step together after a failure."""
    same_error_elsewhere: float = 3
    """For other nodes to show an error too, before it is put down to one node."""
    signal_handler: float = 120
    """For user code with a SIGTERM handler to save and exit, if the job lasts."""
    signal_spread: float = 2
    """How much later than a worker the controller may hear that Slurm has signalled the job."""
    requeue: float = 3
    """Kept free at the very end of a job, since only a job that still runs can requeue itself."""
