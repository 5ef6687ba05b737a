"""Direct TCP connections, on which both ends first prove that they hold a key."""

import contextlib
import errno
import fcntl
import hmac
import itertools
import mmap
import os
import secrets
import socket
import struct
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from monarch_slurm.actor.transport.serialization import Blob, Spans, memfd_create, reopen

LOOPBACK = "127.0.0.1"

_NONCE_BYTES = 16
_PROOF_BYTES = 32
_HANDSHAKE_SECONDS = 10
_MAX_HANDSHAKES = 256
_TICKET = struct.Struct("<Q")
_SILENCE_SECONDS = 60

_dropped: Counter[str] = Counter()


@dataclass(frozen=True)
class ConnectionInfo:
    """The address and the key of a server. Whoever has a run's key can run code on every host."""

    address: str
    port: int
    key: str = field(repr=False)


def count_dropped(why: str) -> None:
    """Counts a refused message or connection, and reports the 1st, 10th, 100th and so on."""
    _dropped[why] += 1
    if str(_dropped[why]).rstrip("0") == "1":
        print(f"Dropped {_dropped[why]} message(s): {why}.", file=sys.stderr, flush=True)


def dropped_messages() -> dict[str, int]:
    """Returns how many messages and connections this process has refused, by reason."""
    return dict(_dropped)


def send_all(connection: socket.socket, memory: memoryview) -> None:
    """Sends all bytes. Unlike in `sendall`, the timeout limits each pause and not the whole."""
    while memory:
        memory = memory[connection.send(memory) :]


def receive_into(connection: socket.socket, memory: memoryview) -> None:
    """Fills `memory`. Raises ConnectionError if the connection closes first."""
    while memory:
        count = connection.recv_into(memory, 0, socket.MSG_WAITALL)
        if not count:
            raise ConnectionError("The connection closed early.")
        memory = memory[count:]


def receive_exactly(connection: socket.socket, length: int) -> bytes:
    """Returns the next `length` bytes. Raises ConnectionError if the connection closes first."""
    buffer = bytearray(length)
    receive_into(connection, memoryview(buffer))
    return bytes(buffer)


def _proof(key: bytes, role: bytes, nonces: bytes, server: tuple[str, int]) -> bytes:
    # The proof covers the server's address, so that an impostor cannot replay it to another server.
    return hmac.digest(key, role + nonces + repr(server).encode(), "sha256")


def connect(
    server: tuple[str, int], key: bytes, timeout: float, source: str | None = None
) -> socket.socket:
    """Connects to an `AuthenticatedServer`. Raises ConnectionError if it has another key."""
    connection = socket.create_connection(server, timeout, (source, 0) if source else None)
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Close with a reset, because many short connections in TIME_WAIT would use up the ports.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        ours = secrets.token_bytes(_NONCE_BYTES)
        nonces = receive_exactly(connection, _NONCE_BYTES) + ours
        connection.sendall(ours + _proof(key, b"client", nonces, server))
        proof = receive_exactly(connection, _PROOF_BYTES)
        if not hmac.compare_digest(proof, _proof(key, b"server", nonces, server)):
            count_dropped("failed authentication")
            raise ConnectionError(f"What listens on {server[0]}:{server[1]} is not of this run.")
    except BaseException:
        connection.close()
        raise
    return connection


class AuthenticatedServer:
    """Listens on a free port of one interface, and serves each connection on a thread."""

    def __init__(self, address: str, key: bytes, serve: Callable[[socket.socket], None]) -> None:
        self._listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        self.server_address: tuple[str, int] = (address, self._listener.getsockname()[1])
        self._key = key
        self._serve = serve
        self._handshake_slots = threading.Semaphore(_MAX_HANDSHAKES)
        threading.Thread(target=self._accept, name="accept", daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while self._handshake_slots.acquire():
            try:
                connection, _ = self._listener.accept()
            except OSError as error:  # the listener is closed, or we are out of descriptors for now
                if error.errno == errno.EINVAL:
                    self._listener.close()
                    return
                self._handshake_slots.release()
                threading.Event().wait(0.1)
            else:
                threading.Thread(
                    target=self._admit, args=(connection,), name="connection", daemon=True
                ).start()

    def _admit(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            is_ours = self._authenticate(connection)
            self._handshake_slots.release()
            if is_ours:
                self._serve(connection)
            else:
                count_dropped("failed authentication")

    def _authenticate(self, connection: socket.socket) -> bool:
        try:
            connection.settimeout(_HANDSHAKE_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            nonces = secrets.token_bytes(_NONCE_BYTES)
            connection.sendall(nonces)
            nonces += receive_exactly(connection, _NONCE_BYTES)
            proof = receive_exactly(connection, _PROOF_BYTES)
            expected = _proof(self._key, b"client", nonces, self.server_address)
            if not hmac.compare_digest(proof, expected):
                return False
            connection.sendall(_proof(self._key, b"server", nonces, self.server_address))
        except OSError:
            return False
        return True


class BlobExchange:
    """Moves blobs between hosts on direct connections, bypassing the store.

    A message carries a ticket for each blob and is delivered at once, which keeps the order. The
    receiving host fetches the content meanwhile, and holds the blob's lock until it is complete.
    """

    def __init__(self, address: str, key: bytes) -> None:
        self._key = key
        self._tickets = itertools.count(1)
        self._offered: dict[int, tuple[int, Blob]] = {}
        self._fetching: dict[socket.socket, int] = {}
        self._server = AuthenticatedServer(address, key, self._hand_over)
        self.server_address = self._server.server_address

    def close(self) -> None:
        self._server.close()
        self._offered.clear()

    def offer(self, host: int, blob: Blob) -> int:
        """Keeps a blob for a host to fetch once, and returns the ticket for it."""
        ticket = next(self._tickets)
        self._offered[ticket] = host, blob
        return ticket

    def fetch(self, host: int, server: tuple[str, int], ticket: int, spans: Spans) -> Blob:
        """Returns a blob at once, and fills it from another host in the background."""
        descriptor = memfd_create("payload")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        blob = Blob(reopen(descriptor), spans)
        filling = (descriptor, host, server, ticket, spans)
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
        """Signs the part that is unpickled. Hashing the tensors too would halve the speed."""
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
        self, descriptor: int, host: int, server: tuple[str, int], ticket: int, spans: Spans
    ) -> None:
        """Downloads a blob. If that fails the file is left empty, which its reader notices."""
        connection, request = None, _TICKET.pack(ticket)
        try:
            os.ftruncate(descriptor, sum(spans[-1]))
            content = memoryview(mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE))
            with connect(server, self._key, _SILENCE_SECONDS) as connection:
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
