"""Sends one message to each host of a mesh, and collects the answers of its members.

Endpoint calls are built on this, and so is running a plain function on a proc or a host.
"""

import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from monarch_slurm.actor.failure import SupervisionError
from monarch_slurm.actor.future import Future
from monarch_slurm.actor.runtime import current_runtime
from monarch_slurm.actor.transport import messages
from monarch_slurm.actor.transport.messages import Address, Answer, ProcId, Target
from monarch_slurm.actor.transport.serialization import Payload, pack, unpack

R = TypeVar("R")

Targets: TypeAlias = dict[int, list[Target]]
"""The procs that a message is for, grouped by host."""
Combine: TypeAlias = Callable[[list[Answer]], R]
"""Makes a call's result from its answers, which are in rank order."""


def targets_of(ranked_procs: Iterable[tuple[int, ProcId]]) -> Targets:
    """Groups procs and their ranks by host."""
    targets: Targets = {}
    for rank, (host, proc) in ranked_procs:
        targets.setdefault(host, []).append((proc, rank))
    return targets


def unpack_answer(answer: Answer) -> Any:
    """Returns the value in an answer, or raises the error in it."""
    value = unpack(answer[2])
    if answer[1] != messages.VALUE:
        raise value
    return value


class PendingCall:
    """The port at which a call's answers arrive. Each rank's answer is passed on only once.

    New answers go to `take(answers, is_last)`, which may return True to close the port early.
    """

    def __init__(self, targets: Targets, take: Callable[[list[Answer], bool], bool]) -> None:
        self._runtime = current_runtime()
        self.address = self._runtime.new_address()
        self._targets = targets
        self._take = take
        self._answered: set[int] = set()
        self._missing = sum(map(len, targets.values()))
        self._runtime.listen(self.address, self)

    def deliver(self, answers: list[Answer]) -> None:
        with _delivering:
            answers = [answer for answer in answers if answer[0] not in self._answered]
            if not answers or not self._missing:
                return
            self._answered.update([answer[0] for answer in answers])
            self._missing -= len(answers)
            if self._take(answers, not self._missing) or not self._missing:
                self._missing = 0
                del self._runtime.receivers[self.address[2]]

    def host_lost(self, news: messages.HostLost) -> None:
        if targets := self._targets.get(news.lost):
            error = pack(SupervisionError(f"Host {news.name} was lost: {news.reason}."))
            self.deliver([(rank, messages.LOST, error) for _, rank in targets])


# A call that has just been made may hear of a lost host while another thread delivers its answers.
_delivering = threading.RLock()


def expect_all(targets: Targets, combine: Combine[R]) -> tuple[Address, Future[R]]:
    """Returns a reply address, and a future that waits for all ranks but fails if one is lost."""
    future: Future[R] = Future(_ours=True)
    received: list[Answer] = []

    def take(answers: list[Answer], is_last: bool) -> bool:
        for answer in answers:
            if answer[1] == messages.LOST:
                future._settle(lambda: unpack_answer(answer))  # noqa: B023 - the loop ends here
                return True
        received.extend(answers)
        if is_last:
            future._settle(lambda: combine(sorted(received)))
        return False

    return PendingCall(targets, take).address, future


def expect_end(targets: Targets, then: Callable[[], None]) -> tuple[Address, Future[None]]:
    """Returns a reply address, and a future that waits until each rank answers or is lost."""
    future: Future[None] = Future(_ours=True)

    def take(answers: list[Answer], is_last: bool) -> bool:
        if is_last:
            then()
            future._settle(lambda: None)
        return False

    return PendingCall(targets, take).address, future


def send_control(
    targets: Targets, actor: str, method: str, reply: Address | None, payload: Payload = b""
) -> None:
    """Sends a message that the runtime itself handles, such as a ping or a request to stop."""
    send, call = current_runtime().send, (actor, method, False, payload, messages.NO_SHAPE, reply)
    for host, on_host in targets.items():
        send(messages.Cast(host, on_host, True, None, *call))


def ping_all(targets: Targets, actor: str, result: R) -> Future[R]:
    """Returns a future of `result`, which is done once every rank has handled a ping."""
    reply, future = expect_all(targets, lambda answers: result)
    send_control(targets, actor, messages.PING, reply)
    return future


def unpack_only(answers: list[Answer]) -> Any:
    """Returns the value of a call that has one answer."""
    return unpack_answer(answers[0])


def unpack_all(answers: list[Answer]) -> list[Any]:
    """Returns the values of all answers, or raises the first error among them."""
    return [*map(unpack_answer, answers)]


def call_service(
    procs: Iterable[ProcId], name: str, payload: Payload, combine: Combine[R]
) -> Future[R]:
    """Has each process run the function in `payload`. Errors refer to it as `name`."""
    targets = targets_of(enumerate(procs))
    reply, future = expect_all(targets, combine)
    send_control(targets, messages.SERVICE, name, reply, payload)
    return future


def run_on_procs(procs: Iterable[ProcId], func: Callable[..., R], *args: Any) -> Future[list[R]]:
    """Calls a function in each process, on a new thread, whatever its actors are doing."""
    return call_service(procs, func.__name__, pack((func, args)), unpack_all)


def run_on_proc(proc: ProcId, func: Callable[..., R], *args: Any) -> Future[R]:
    """Calls a function in one process, on a new thread, whatever its actors are doing."""
    return call_service([proc], func.__name__, pack((func, args)), unpack_only)


def run_on_host(host: int, func: Callable[..., R], *args: Any) -> Future[R]:
    """Calls a function in the process of a host's relay, on a new thread."""
    return run_on_proc((host, messages.RELAY_PROC), func, *args)


def run_on_hosts(hosts: Iterable[int], func: Callable[..., R], *args: Any) -> dict[int, Future[R]]:
    """Calls a function in each host's relay. A lost or slow host delays only its own future."""
    name, payload, relay = func.__name__, pack((func, args)), messages.RELAY_PROC
    return {host: call_service([(host, relay)], name, payload, unpack_only) for host in hosts}


def broadcast_to_hosts(hosts: Iterable[int], func: Callable[..., object], *args: Any) -> None:
    """Calls a function in each host's relay, and discards its result or error."""
    targets = {host: [(messages.RELAY_PROC, 0)] for host in hosts}
    send_control(targets, messages.SERVICE, func.__name__, None, pack((func, args)))
