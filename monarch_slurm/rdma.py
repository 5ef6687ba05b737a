"""Handles to memory that other processes read and write directly, with no endpoint involved.

The names are Monarch's. The transport is authenticated TCP, straight between the two processes and
into the destination's memory; a device tensor is staged through host memory. It is not RDMA.
Connections are reused, and a large read from an agent uses all the hosts' fast interfaces.
"""

import contextlib
import copy
import itertools
import secrets
import socket
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, Literal, Self

from monarch_slurm.actor import Future, current_runtime, run_in_background, tag_exception
from monarch_slurm.actor.transport import (
    PIECE_BYTES,
    AuthenticatedServer,
    ConnectionPool,
    Interface,
    Route,
    StripedTransfer,
    local_interfaces,
    memory_at,
    other_fast_interfaces,
    pair_interfaces,
    receive_exactly,
    receive_into,
    send_all,
    serve_requests,
)

__all__ = ["RDMAAction", "RDMABuffer", "get_rdma_backend", "is_ibverbs_available"]

_REQUEST = struct.Struct("<BQQQ")  # operation, region, offset, bytes
_READ, _WRITE, _DROP = range(3)
_YES, _NO = b"y", b"n"
_OTHER_ROUTE_SECONDS = 10  # the silence after which the main route takes over another's piece


def get_rdma_backend() -> Literal["tcp"]:
    """Returns the name of the transport, which is always TCP."""
    return "tcp"


def is_ibverbs_available() -> bool:
    """Returns False, since this package never uses ibverbs."""
    return False


def listen_on_all_fast_interfaces() -> None:
    """Lets others read this process's memory through all fast interfaces. Call it at the start."""
    _regions.uses_all_interfaces = True


@cache
def _other_interfaces(address: str) -> list[Interface]:
    return other_fast_interfaces(address, local_interfaces())


class _Memory:
    """A contiguous tensor or buffer, as bytes."""

    def __init__(self, data: Any) -> None:
        is_tensor = isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ()))
        if not is_tensor and not isinstance(data, memoryview):
            raise ValueError(f"This takes a tensor or a memoryview, not {type(data).__name__}.")
        is_contiguous = data.is_contiguous() if is_tensor else data.c_contiguous
        if data.ndim != 1 or not is_contiguous or not data.nbytes:
            raise ValueError(
                "The memory must be one-dimensional, contiguous and not empty. Try view(-1)."
            )
        self.size: int = data.nbytes
        self.is_on_host: bool = not is_tensor or data.is_cpu
        self.is_writable = is_tensor or not data.readonly
        self._data = data.detach() if is_tensor else data.cast("B")

    def _on_host(self, data: Any) -> memoryview:
        return data if isinstance(data, memoryview) else memory_at(data.data_ptr(), self.size, data)

    def send(self, connection: socket.socket, offset: int, size: int) -> None:
        data = self._data
        memory = self._on_host(data if isinstance(data, memoryview) else data.cpu())
        send_all(connection, memory[offset : offset + size])

    def receive(self, connection: socket.socket, offset: int, size: int) -> None:
        data = self._data
        if self.is_on_host:
            receive_into(connection, self._on_host(data)[offset : offset + size])
            return
        import torch

        staged = torch.empty(size, dtype=torch.uint8)
        receive_into(connection, memory_at(staged.data_ptr(), size, staged))
        data.view(torch.uint8)[offset : offset + size].copy_(staged)


class _Regions:
    """The memory that this process has exposed, and the servers through which others reach it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._servers: list[AuthenticatedServer] = []
        """The first listens on the job's own interface."""
        self.uses_all_interfaces = False
        self.other_ports: dict[Interface, int] = {}
        self._key = b""
        # Start at random, or a dead process's handle could reach another's memory on a reused port.
        self._numbers = itertools.count(secrets.randbits(62))
        self.exposed: dict[int, _Memory] = {}

    def expose(self, memory: _Memory) -> tuple[tuple[str, int], int]:
        runtime = current_runtime()
        with self._lock:
            if not self._servers or self._key != runtime.key:  # a new controller has a new key
                self.exposed.clear()
                self._listen(runtime.address, runtime.key)
            number = next(self._numbers)
            self.exposed[number] = memory
            return self._servers[0].server_address, number

    def _listen(self, address: str, key: bytes) -> None:
        while self._servers:
            self._servers.pop().close()
        self._key, self.other_ports = key, {}
        serve = partial(self._serve, key)
        self._servers.append(AuthenticatedServer(address, key, serve))
        for interface in _other_interfaces(address) if self.uses_all_interfaces else ():
            with contextlib.suppress(OSError):  # it has lost its address
                self._servers.append(AuthenticatedServer(str(interface.address.ip), key, serve))
                self.other_ports[interface] = self._servers[-1].server_address[1]

    def has(self, number: int) -> bool:
        return number in self.exposed and self._key == current_runtime().key

    def _serve(self, key: bytes, connection: socket.socket) -> None:
        serve_requests(connection, _REQUEST.size, partial(self._answer, key, connection))

    def _answer(self, key: bytes, connection: socket.socket, request: bytes) -> None:
        if key != self._key:
            raise ConnectionError("The connection was made with a key that has been replaced.")
        operation, number, offset, size = _REQUEST.unpack(request)
        memory = self.exposed.pop(number, None) if operation == _DROP else self.exposed.get(number)
        connection.sendall(_YES if memory or operation == _DROP else _NO)
        if memory and operation == _READ:
            memory.send(connection, offset, size)
        elif memory and operation == _WRITE:
            memory.receive(connection, 0, size)
            connection.sendall(_YES)


_regions = _Regions()
_connections = ConnectionPool()


class RDMABuffer:
    """A handle to memory, which can be sent to any process. The memory stays alive until `drop`.

    Nothing locks the memory: a reader sees whatever the owner is writing at the time.
    """

    def __init__(self, data: Any) -> None:
        memory = _Memory(data)
        self._size, self._is_writable = memory.size, memory.is_writable
        self._offset = 0
        self._host = current_runtime().host_name
        self._server_address, self._number = _regions.expose(memory)
        self._other_ports = _regions.other_ports

    def read_only_slice(self, offset: int, size: int) -> Self:
        """Returns a handle that reads `size` bytes, from `offset` in the exposed memory."""
        part = copy.copy(self)
        part._offset, part._size, part._is_writable = offset, size, False
        return part

    def is_exposed(self) -> bool:
        """Returns whether the handle still works. Call it in the process that made the handle."""
        return _regions.has(self._number)

    def drop_locally(self) -> None:
        """Drops the buffer without a connection. Call it in the process that made the handle."""
        _regions.exposed.pop(self._number, None)

    def size(self) -> int:
        """Returns the size in bytes."""
        return self._size

    def read_into(self, dst: Any, *, timeout: float = 60) -> Future[None]:
        return RDMAAction().read_remote(dst, self).submit(timeout=timeout)

    def write_from(self, src: Any, *, timeout: float = 60) -> Future[None]:
        return RDMAAction().write_remote(self, src).submit(timeout=timeout)

    def drop(self) -> Future[None]:
        return run_in_background(partial(self._transfer, _DROP, None, 60))

    def _transfer(self, operation: int, memory: _Memory | None, timeout: float) -> None:
        try:
            if memory and operation == _READ:
                self._read(memory, timeout)
                return
            route, size = Route(self._server_address), memory.size if memory else 0
            with self._request(route, operation, 0, size, timeout) as connection:
                if memory:
                    memory.send(connection, 0, memory.size)
                    receive_exactly(connection, 1)
        except TimeoutError:
            silent = TimeoutError(f"The buffer on {self._host} was silent for {timeout} s.")
            raise tag_exception(silent, lost_peer=True) from None
        except OSError as error:
            if operation != _DROP:
                gone = ConnectionError(f"The buffer's process on {self._host} is gone: {error}")
                raise tag_exception(gone, lost_peer=True) from None

    def _read(self, memory: _Memory, timeout: float) -> None:
        main = Route(self._server_address)

        def read(route: Route, offset: int, size: int) -> None:
            seconds = timeout if route == main else min(timeout, _OTHER_ROUTE_SECONDS)
            with self._request(route, _READ, offset, size, seconds) as connection:
                memory.receive(connection, offset, size)

        if self._other_ports and memory.is_on_host and self._size > PIECE_BYTES:
            ours = _other_interfaces(current_runtime().address)
            others = [
                Route((str(far.address.ip), self._other_ports[far]), str(near.address.ip))
                for near, far in pair_interfaces(ours, [*self._other_ports])
            ]
            StripedTransfer(self._size, read).run(main, others)
        else:
            read(main, 0, self._size)

    @contextlib.contextmanager
    def _request(
        self, route: Route, operation: int, offset: int, size: int, timeout: float
    ) -> Iterator[socket.socket]:
        request = _REQUEST.pack(operation, self._number, self._offset + offset, size)
        key = current_runtime().key
        with _connections.request(route, key, request, timeout) as (connection, answer):
            if answer != _YES:
                raise RuntimeError("The buffer has been dropped.")
            yield connection


class RDMAAction:
    """Several transfers, done in the order in which they were added."""

    def __init__(self) -> None:
        self._transfers: list[Callable[[float], None]] = []

    def read_remote(self, dst: Any, buffer: RDMABuffer) -> Self:
        memory = _Memory(dst)
        if memory.size < buffer.size() or not memory.is_writable:
            raise ValueError(f"The destination needs {buffer.size()} writable bytes.")
        self._transfers.append(partial(buffer._transfer, _READ, memory))
        return self

    def write_remote(self, buffer: RDMABuffer, src: Any) -> Self:
        memory = _Memory(src)
        if not buffer._is_writable:
            raise ValueError("The buffer is read-only.")
        if memory.size > buffer.size():
            raise ValueError(f"The source has {memory.size} bytes, and the buffer {buffer.size()}.")
        self._transfers.append(partial(buffer._transfer, _WRITE, memory))
        return self

    def submit(self, timeout: float = 60) -> Future[None]:
        """Starts the transfers. `timeout` is how long the other process may stay silent."""
        transfers = self._transfers.copy()

        def run() -> None:
            for transfer in transfers:
                transfer(timeout)

        return run_in_background(run)
