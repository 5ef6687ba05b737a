"""Moves blobs between hosts on direct connections, past the store.

A message carries a ticket for each blob and is handed on at once, so order is kept. The receiving
host fetches the content meanwhile, and holds the blob's lock until it is whole.
"""

import contextlib
import fcntl
import hmac
import itertools
import mmap
import os
import socket
import struct
import threading

from monarch_slurm.actor.blob import Blob, Spans, reopen
from monarch_slurm.actor.doorway import (
    AuthenticatedServer,
    connect,
    count_dropped,
    receive_exactly,
    receive_into,
    send_all,
)
from monarch_slurm.actor.memfd import memfd_create

_TICKET = struct.Struct("<Q")
_SILENCE_SECONDS = 60


class BlobExchange:
    def __init__(self, address: str, key: bytes) -> None:
        self._key = key
        self._tickets = itertools.count(1)
        self._offered: dict[int, tuple[int, Blob]] = {}
        self._fetching: dict[socket.socket, int] = {}
        self._doorway = AuthenticatedServer(address, key, self._hand_over)
        self.place = self._doorway.place

    def close(self) -> None:
        self._doorway.close()
        self._offered.clear()

    def offer(self, host: int, blob: Blob) -> int:
        ticket = next(self._tickets)
        self._offered[ticket] = host, blob
        return ticket

    def fetch(self, host: int, place: tuple[str, int], ticket: int, spans: Spans) -> Blob:
        descriptor = memfd_create("payload")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        blob = Blob(reopen(descriptor), spans)
        filling = (descriptor, host, place, ticket, spans)
        threading.Thread(target=self._fill, args=filling, daemon=True).start()
        return blob

    def forget_host(self, host: int) -> None:
        for ticket, (recipient, _) in list(self._offered.items()):
            if recipient == host:
                self._offered.pop(ticket, None)
        for connection, sender in list(self._fetching.items()):
            if sender == host:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def _signature(self, request: bytes, stream: memoryview) -> bytes:
        """Of the part that is unpickled. Hashing the tensors too would halve the speed."""
        signature = hmac.new(self._key, request, "sha256")
        signature.update(stream)
        return signature.digest()

    def _hand_over(self, connection: socket.socket) -> None:
        connection.settimeout(_SILENCE_SECONDS)
        request = receive_exactly(connection, _TICKET.size)
        if offer := self._offered.pop(_TICKET.unpack(request)[0], None):
            blob = offer[1]
            blob.await_content()
            content = memoryview(mmap.mmap(blob.descriptor, len(blob), prot=mmap.PROT_READ))
            send_all(connection, content)
            connection.sendall(self._signature(request, content[: blob.spans[0][1]]))

    def _fill(
        self, descriptor: int, host: int, place: tuple[str, int], ticket: int, spans: Spans
    ) -> None:
        """A blob that is left empty tells its reader that the transfer failed."""
        connection, request = None, _TICKET.pack(ticket)
        try:
            os.ftruncate(descriptor, sum(spans[-1]))
            content = memoryview(mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
            with connect(place, self._key, _SILENCE_SECONDS) as connection:
                self._fetching[connection] = host
                connection.sendall(request)
                receive_into(connection, content)
                expected = self._signature(request, content[: spans[0][1]])
                if not hmac.compare_digest(receive_exactly(connection, len(expected)), expected):
                    count_dropped("bad signature")
                    raise ConnectionError
        except OSError:
            os.ftruncate(descriptor, 0)
        finally:
            if connection:
                self._fetching.pop(connection, None)
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
