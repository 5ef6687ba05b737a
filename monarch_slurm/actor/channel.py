"""Ports: addresses that any process can send values to."""

import pickle
import threading
import weakref
from collections import deque
from functools import partial
from typing import Any, Generic, TypeVar

import cloudpickle

from monarch_slurm.actor import messages, runtime
from monarch_slurm.actor.future import Future
from monarch_slurm.actor.messages import ERROR, VALUE, Address, Answer

R = TypeVar("R")


def open_answer(answer: Answer) -> Any:
    """The value in an answer; an error in it is raised."""
    _, kind, payload = answer
    value = pickle.loads(payload)
    if kind != VALUE:
        raise value
    return value


class Port(Generic[R]):
    """The sending end of a channel. Sends from one thread arrive in order, and do not wait."""

    def __init__(self, address: Address, replying_rank: int | None = None) -> None:
        self._address = address
        self._replying_rank = replying_rank

    def send(self, value: R) -> None:
        self._post(VALUE, value)

    def exception(self, error: BaseException) -> None:
        self._post(ERROR, error)

    def _post(self, kind: int, value: object) -> None:
        answer = (self._replying_rank or 0, kind, cloudpickle.dumps(value))
        if self._replying_rank is None:
            runtime.current().send(messages.Deliver(*self._address, [answer]))
        else:
            runtime.current().send(messages.Reply(self._address, answer))


class _Inbox:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.answers: deque[Answer] = deque()
        self.readers: deque[Future[Any]] = deque()

    def deliver(self, answers: list[Answer]) -> None:
        with self.lock:
            self.answers.extend(answers)
            while self.answers and self.readers:
                self.readers.popleft()._settle(partial(open_answer, self.answers.popleft()))

    def host_lost(self, host: int, reason: str) -> None:
        pass


class PortReceiver(Generic[R]):
    """The receiving end of a channel. The channel closes when this is dropped."""

    def __init__(self, port: int) -> None:
        self._inbox = _Inbox()
        receivers = runtime.current().receivers
        receivers[port] = self._inbox
        weakref.finalize(self, receivers.pop, port, None)

    def recv(self) -> Future[R]:
        """The next value."""
        future: Future[R] = Future()
        future._keep_alive = self  # type: ignore[attr-defined]
        with self._inbox.lock:
            self._inbox.readers.append(future)
        self._inbox.deliver([])
        return future


class Channel(Generic[R]):
    @staticmethod
    def open() -> tuple[Port[R], PortReceiver[R]]:
        address = runtime.current().new_address()
        return Port(address), PortReceiver(address[2])
