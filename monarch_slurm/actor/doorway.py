"""TCP connections on which both ends prove that they hold the key, before anything else."""

import contextlib
import errno
import hmac
import secrets
import socket
import struct
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

_NONCE_BYTES = 16
_PROOF_BYTES = 32
_HANDSHAKE_SECONDS = 10
_MAX_STRANGERS = 256

_dropped: Counter[str] = Counter()


@dataclass(frozen=True)
class ConnectionInfo:
    """Where to connect. Whoever has the key can run code on every host."""

    address: str
    port: int
    key: str = field(repr=False)


def count_dropped(why: str) -> None:
    _dropped[why] += 1
    if str(_dropped[why]).rstrip("0") == "1":
        print(f"Dropped {_dropped[why]} message(s): {why}.", file=sys.stderr, flush=True)


def dropped_messages() -> dict[str, int]:
    """How many messages and connections this process has refused, by reason."""
    return dict(_dropped)


def send_all(connection: socket.socket, memory: memoryview) -> None:
    """Unlike with `sendall`, the timeout is for a silence and not for the whole."""
    while memory:
        memory = memory[connection.send(memory) :]


def receive_into(connection: socket.socket, memory: memoryview) -> None:
    while memory:
        count = connection.recv_into(memory)
        if not count:
            raise ConnectionError("The connection closed early.")
        memory = memory[count:]


def receive_exactly(connection: socket.socket, length: int) -> bytes:
    buffer = bytearray(length)
    receive_into(connection, memoryview(buffer))
    return bytes(buffer)


def _proof(key: bytes, role: bytes, nonces: bytes, server: tuple[str, int]) -> bytes:
    # The server's place is part of it, so that a stranger cannot pass a proof on to another.
    return hmac.digest(key, role + nonces + repr(server).encode(), "sha256")


def connect(server: tuple[str, int], key: bytes, timeout: float) -> socket.socket:
    connection = socket.create_connection(server, timeout)
    try:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # A reset on closing, or many short connections would use up the ports.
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
        self.place: tuple[str, int] = (address, self._listener.getsockname()[1])
        self._key = key
        self._serve = serve
        self._strangers = threading.Semaphore(_MAX_STRANGERS)
        threading.Thread(target=self._accept, name="doorway", daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        while self._strangers.acquire():
            try:
                connection, _ = self._listener.accept()
            except OSError as error:  # if not closed, then out of descriptors for now
                if error.errno == errno.EINVAL:
                    self._listener.close()
                    return
                self._strangers.release()
                threading.Event().wait(0.1)
            else:
                threading.Thread(
                    target=self._admit, args=(connection,), name="connection", daemon=True
                ).start()

    def _admit(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            is_ours = self._authenticate(connection)
            self._strangers.release()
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
            if not hmac.compare_digest(proof, _proof(self._key, b"client", nonces, self.place)):
                return False
            connection.sendall(_proof(self._key, b"server", nonces, self.place))
        except OSError:
            return False
        return True
