"""Authenticated connections that stay open for further requests, on the client and the server."""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from monarch_slurm.actor.transport.tcp import connect, receive_exactly

_IDLE_SECONDS = 300
_SILENCE_SECONDS = 60
_MAX_IDLE = 128  # at each end, as every connection takes a descriptor

_idle_slots = threading.Semaphore(_MAX_IDLE)


class Route(NamedTuple):
    """A server, and the local address from which to reach it. None leaves that to the kernel."""

    server: tuple[str, int]
    source: str | None = None


class ConnectionPool:
    """A client's idle connections. Any thread may use it, and a forked child starts with none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[socket.socket, tuple[Route, bytes, float]] = {}
        """The route, the key and the time of the last use of each, oldest first."""
        os.register_at_fork(after_in_child=self._forget)

    @contextlib.contextmanager
    def request(
        self, route: Route, key: bytes, request: bytes, timeout: float
    ) -> Iterator[tuple[socket.socket, bytes]]:
        """Sends a request, and gives the connection and the first byte of the answer.

        The request must be safe to repeat, as the server may have closed an idle connection. The
        connection is kept unless the block raises. A silence of `timeout` raises TimeoutError.
        """
        connection = self._take(route, key)
        try:
            answer = None
            if connection:
                try:
                    answer = _ask(connection, request, timeout)
                except ConnectionError:
                    connection.close()
            if connection is None or answer is None:
                connection = connect(route.server, key, timeout, route.source)
                answer = _ask(connection, request, timeout)
            yield connection, answer
        except BaseException as error:
            if connection:
                connection.close()
            if isinstance(error, BlockingIOError):
                raise TimeoutError from None
            raise
        with self._lock:
            self._idle[connection] = route, key, time.monotonic()

    def _take(self, route: Route, key: bytes) -> socket.socket | None:
        with self._lock:
            for connection, (_, its_key, used_at) in [*self._idle.items()]:
                is_stale = its_key != key or time.monotonic() - used_at > _IDLE_SECONDS
                if is_stale or len(self._idle) > _MAX_IDLE:
                    del self._idle[connection]
                    connection.close()
            for connection, held in reversed(self._idle.items()):
                if held[0] == route:
                    del self._idle[connection]
                    return connection
        return None

    def _forget(self) -> None:
        self._lock = threading.Lock()
        while self._idle:
            self._idle.popitem()[0].close()  # the parent's descriptor keeps the connection open


def serve_requests(connection: socket.socket, size: int, answer: Callable[[bytes], None]) -> None:
    """Calls `answer` with each request of `size` bytes. It ends with an OSError, or when full."""
    _limit_silence(connection, _SILENCE_SECONDS)
    answer(receive_exactly(connection, size))
    while _idle_slots.acquire(blocking=False):
        try:
            _limit_silence(connection, _IDLE_SECONDS + _SILENCE_SECONDS)
            request = receive_exactly(connection, size)
        finally:
            _idle_slots.release()
        _limit_silence(connection, _SILENCE_SECONDS)
        answer(request)


def _ask(connection: socket.socket, request: bytes, timeout: float) -> bytes:
    _limit_silence(connection, timeout)
    connection.sendall(request)
    return receive_exactly(connection, 1)


def _limit_silence(connection: socket.socket, seconds: float) -> None:
    """Has the kernel keep the timeout, so that one call moves a whole buffer without the GIL.

    With Python's own timeout, each call returns after what fits in the socket's buffer.
    """
    connection.settimeout(None)
    limit = struct.pack("ll", *divmod(max(int(min(seconds, 2**31) * 1e6), 1), 10**6))
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connection.setsockopt(socket.SOL_SOCKET, option, limit)
