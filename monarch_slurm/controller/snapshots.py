"""The controller's side of memory snapshots: which to restore, whether they fit, and how often."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable

from monarch_slurm.actor import (
    Future,
    IntRanges,
    SupervisionError,
    broadcast_to_hosts,
    run_on_hosts,
)
from monarch_slurm.checkpoint import snapshot_store
from monarch_slurm.rundir import events
from monarch_slurm.worker.protocol import SaveFailed, SnapshotKept, SnapshotResult

OVERHEAD = 0.01
"""The largest share of training time that snapshots may take."""
_USABLE_MEMORY = 0.8
_FAILURES_TOLD = 3  # the first may be the echo of a lost node


class SnapshotInventory:
    """What the agents hold. A host that is lost meanwhile counts as holding nothing."""

    def __init__(
        self, hosts: Iterable[int], generation: int, known: dict[int, snapshot_store.HostInventory]
    ) -> None:
        """Those that are not `known` are asked."""
        asked = run_on_hosts(
            {*hosts} - known.keys(), snapshot_store.STORE.take_inventory, generation
        )
        answers = {
            host: answer.get()
            for host, answer in asked.items()
            if not isinstance(answer.exception(), SupervisionError)
        }
        self._generation = generation
        self._stock = dict(sorted((known | answers).items()))

    def newest(self) -> snapshot_store.Snapshot | None:
        return newest_whole(self._stock)

    def keep_only(self, snapshot: snapshot_store.Snapshot | None) -> None:
        broadcast_to_hosts(
            self._stock,
            snapshot_store.STORE.keep_only,
            snapshot and snapshot.first.key,
            self._generation,
        )

    def empty(self) -> None:
        for answer in run_on_hosts(self._stock, snapshot_store.STORE.clear).values():
            answer.exception()

    def shortfall(self, hosts: list[int], sizes: list[int], sharing: int) -> str | None:
        """Why they do not fit, given each host's bytes of state. `sharing` hosts are one."""
        for position, host in enumerate(hosts):
            needed = 2 * (sizes[position] + (sizes[position - 1] if len(hosts) > 1 else 0))
            room = (
                _USABLE_MEMORY * self._stock[host].room / sharing if host in self._stock else needed
            )
            if needed > room:
                return (
                    f"they need {needed / 2**30:.3g} GiB of a node's memory, and "
                    f"{max(room, 0) / 2**30:.3g} GiB can be spared"
                )
        return None


def newest_whole(stock: dict[int, snapshot_store.HostInventory]) -> snapshot_store.Snapshot | None:
    """The newest step that is whole on every rank or its buddy."""
    firsts = {first.key: first for held in stock.values() for first in held.firsts}
    for key, first in sorted(firsts.items(), reverse=True):
        spans = [(host, *span) for host, held in stock.items() for span in held.ranks.get(key, ())]
        block = math.gcd(first.layout.workers, *(end for _, *ends in spans for end in ends))
        holders: list[list[int]] = [[] for _ in range(first.layout.workers // block)]
        for host, start, end in spans:
            for hosts in holders[start // block : end // block]:
                hosts.append(host)
        if all(holders):
            copies = [IntRanges(hosts[copy] for hosts in holders) for copy in (0, -1)]
            return snapshot_store.Snapshot(first, block, copies)
    return None


def interval(cost: float, seconds_between_faults: float) -> float:
    """Young's optimum, which weighs the cost against the work that a fault would undo."""
    return max(math.sqrt(2 * cost * seconds_between_faults), cost / OVERHEAD)


class SnapshotScheduler:
    """Orders a snapshot when one is due, and the last is safe to be the only one."""

    def __init__(
        self,
        order: Callable[[], Future[list[SnapshotResult]]],
        seconds_between_faults: Callable[[], float],
        has_buddies: bool,
        tell: Callable[[events.Event], None],
    ) -> None:
        self._tell = tell
        self._failures = 0
        self._order = order
        self._seconds_between_faults = seconds_between_faults
        # A rank's own copy is whole before the next step's collective; a buddy's may not be.
        self._most_pending = 1 if has_buddies else 3
        self._pending: deque[Future[list[SnapshotResult]]] = deque()
        self._costs: deque[float] = deque(maxlen=5)
        self._ordered_at = -math.inf

    def note_save(self) -> None:
        """A save is a snapshot too."""
        self._ordered_at = time.monotonic()

    def order_if_due(self, slack: float) -> None:
        """`slack` is the time until the next chance."""
        while self._pending and self._pending[0].done():
            answers = self._pending.popleft().get()
            if failed := next((a for a in answers if isinstance(a, SaveFailed)), None):
                self._failures += 1
                if self._failures == _FAILURES_TOLD:
                    self._tell(events.SnapshotsFailing(reason=failed.reason.rpartition("\n")[2]))
            else:
                self._costs.append(max(a.seconds for a in answers if isinstance(a, SnapshotKept)))
        if len(self._pending) >= (self._most_pending if self._costs else 1):
            return
        wait = interval(min(self._costs, default=0), self._seconds_between_faults())
        wait = max(wait, min(self._failures, 60))
        if time.monotonic() + slack / 2 - self._ordered_at >= wait:
            self._pending.append(self._order())
            self._ordered_at = time.monotonic()
