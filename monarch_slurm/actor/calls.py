"""Sends one message a host to the members of a mesh, and collects their answers."""

import pickle
import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeAlias, TypeVar

from monarch_slurm.actor import runtime
from monarch_slurm.actor.channel import open_answer
from monarch_slurm.actor.failure import SupervisionError
from monarch_slurm.actor.future import Future
from monarch_slurm.actor.messages import LOST, Answer, Target

R = TypeVar("R")

ProcId: TypeAlias = tuple[int, str]
"""A host, and the name of a proc on it."""


def targets_by_host(procs: Sequence[ProcId]) -> dict[int, list[Target]]:
    targets: dict[int, list[Target]] = {}
    for rank, (host, proc) in enumerate(procs):
        targets.setdefault(host, []).append((proc, rank))
    return targets


class PendingCall(Generic[R]):
    """Settles its future once every rank has answered, or as soon as one is lost."""

    def __init__(
        self, targets: dict[int, list[Target]], combine: Callable[[list[Answer]], R]
    ) -> None:
        self._runtime = runtime.current()
        self.address = self._runtime.new_address()
        self.future: Future[R] = Future()
        self._targets = targets
        self._combine = combine
        self._expected = sum(map(len, targets.values()))
        self._answers: dict[int, Answer] = {}
        self._lock = threading.Lock()
        self._runtime.receivers[self.address[2]] = self
        for host, reason in list(self._runtime.lost_hosts.items()):
            self.host_lost(host, reason)

    def deliver(self, answers: list[Answer]) -> None:
        with self._lock:
            self._answers.update((answer[0], answer) for answer in answers)
            lost = next((answer for answer in answers if answer[1] == LOST), None)
            is_over = lost or len(self._answers) == self._expected
            if not is_over or not self._runtime.receivers.pop(self.address[2], None):
                return
        ordered = [lost] if lost else sorted(self._answers.values())
        self.future._settle(lambda: open_answer(lost) if lost else self._combine(ordered))

    def host_lost(self, host: int, reason: str) -> None:
        error = pickle.dumps(SupervisionError(reason))
        ranks = [rank for _, rank in self._targets.get(host, []) if rank not in self._answers]
        self.deliver([(rank, LOST, error) for rank in ranks])
