"""Lets the threads that serve a node's workers send one message between them."""

import threading
from collections.abc import Callable, Hashable
from concurrent import futures
from typing import Generic, TypeVar

T = TypeVar("T")

_WAIT_SECONDS = 0.5


class Batcher(Generic[T]):
    def __init__(self) -> None:
        self._arrival = threading.Condition()
        self._forming: dict[Hashable, tuple[list[T], futures.Future[object]]] = {}

    def join(
        self, key: Hashable, item: T, expected: int, send: Callable[[list[T]], object]
    ) -> None:
        """Returns when `send` has. The first to come waits a moment for the others with its key."""
        with self._arrival:
            items, sent = self._forming.setdefault(key, ([], futures.Future()))
            items.append(item)
            self._arrival.notify_all()
            if is_first := len(items) == 1:
                self._arrival.wait_for(lambda: len(items) >= expected, _WAIT_SECONDS)
                del self._forming[key]
        if is_first:
            try:
                sent.set_result(send(items))
            except Exception as error:
                sent.set_exception(error)
        sent.result()
