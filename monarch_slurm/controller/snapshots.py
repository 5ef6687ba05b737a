"""The controller's side of memory snapshots: which to restore, whether they fit, and how often."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from monarch_slurm import events
from monarch_slurm.actor import Future, SupervisionError, ValueMesh
from monarch_slurm.actor.calls import run_in
from monarch_slurm.actor.messages import RELAY_PROC
from monarch_slurm.checkpoint import vault

OVERHEAD = 0.01
"""The largest share of training time that snapshots may take."""
_USABLE_MEMORY = 0.8
_FAILURES_TOLD = 3  # the first may be the echo of a lost node


@dataclass(frozen=True)
class Snapshot:
    sources: list[list[tuple[int, vault.Holding]]]
    """For each rank, the hosts that hold its piece."""

    @property
    def first(self) -> vault.Piece:
        return self.sources[0][0][1].piece


class Stock:
    """What the agents hold. A host that is lost meanwhile counts as holding nothing."""

    def __init__(self, hosts: Iterable[int], generation: int) -> None:
        asked = {host: run_in([(host, RELAY_PROC)], vault.take_stock, generation) for host in hosts}
        self._stock = {
            host: answer.get()[0]
            for host, answer in asked.items()
            if not isinstance(answer.exception(), SupervisionError)
        }

    def newest(self) -> Snapshot | None:
        """The newest step that is whole on every rank or its buddy."""
        found: dict[tuple[int, int, int], dict[int, list[tuple[int, vault.Holding]]]] = {}
        for host, (holdings, _) in self._stock.items():
            for holding in holdings:
                piece = holding.piece
                found.setdefault(piece.key, {}).setdefault(piece.label.rank, []).append(
                    (host, holding)
                )
        whole = [
            key
            for key, ranks in found.items()
            if len(ranks) == Snapshot([*ranks.values()]).first.layout.workers
        ]
        return (
            Snapshot([copies for _, copies in sorted(found[max(whole)].items())]) if whole else None
        )

    def keep_only(self, snapshot: Snapshot | None) -> None:
        kept = snapshot and snapshot.first.key
        for answer in [run_in([(host, RELAY_PROC)], vault.keep_only, kept) for host in self._stock]:
            answer.exception()

    def empty(self) -> None:
        for answer in [run_in([(host, RELAY_PROC)], vault.empty) for host in self._stock]:
            answer.exception()

    def shortfall(self, hosts: list[int], sizes: list[int], sharing: int) -> str | None:
        """Why they do not fit, given each host's bytes of state. `sharing` hosts are one."""
        for position, host in enumerate(hosts):
            needed = 2 * (sizes[position] + (sizes[position - 1] if len(hosts) > 1 else 0))
            room = (
                _USABLE_MEMORY * self._stock[host][1] / sharing if host in self._stock else needed
            )
            if needed > room:
                return (
                    f"they need {needed / 2**30:.3g} GiB of a node's memory, and "
                    f"{max(room, 0) / 2**30:.3g} GiB can be spared"
                )
        return None


def interval(cost: float, seconds_between_faults: float) -> float:
    """Young's optimum, which weighs the cost against the work that a fault would undo."""
    return max(math.sqrt(2 * cost * seconds_between_faults), cost / OVERHEAD)


class Pace:
    """Orders a snapshot when one is due, and the last is safe to be the only one."""

    def __init__(
        self,
        order: Callable[[], Future[ValueMesh[float | str]]],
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
        self._pending: deque[Future[ValueMesh[float | str]]] = deque()
        self._costs: deque[float] = deque(maxlen=5)
        self._ordered_at = -math.inf

    def note_save(self) -> None:
        """A save is a snapshot too."""
        self._ordered_at = time.monotonic()

    def order_if_due(self, slack: float) -> None:
        """`slack` is the time until the next chance."""
        while self._pending and self._pending[0]._is_ready():
            answers = self._pending.popleft().get().values()
            if problem := next((answer for answer in answers if isinstance(answer, str)), None):
                self._failures += 1
                if self._failures == _FAILURES_TOLD:
                    self._tell(events.SnapshotsFailing(reason=problem.rpartition("\n")[2]))
            else:
                self._costs.append(max(map(float, answers)))
        if len(self._pending) >= (self._most_pending if self._costs else 1):
            return
        wait = interval(min(self._costs, default=0), self._seconds_between_faults())
        wait = max(wait, min(self._failures, 60))
        if time.monotonic() + slack / 2 - self._ordered_at >= wait:
            self._pending.append(self._order())
            self._ordered_at = time.monotonic()
