"""Carries messages between hosts through a torch TCPStore, with one queue for each host.

Every frame is signed, and one that fails the check is dropped before anything is unpickled.
"""

import contextlib
import hashlib
import hmac
import pickle
import socket
import struct
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import TypeAlias

from torch.distributed import DistError, TCPStore

from monarch_slurm.actor.transport.messages import Heartbeat, Message, decode, encode
from monarch_slurm.actor.transport.tcp import BlobExchange, ConnectionInfo, count_dropped

_HEADER = struct.Struct("<IIQ?")  # sender, recipient, sequence number, whether more frames follow
_SIGNATURE_BYTES = hashlib.sha256().digest_size
MAX_FRAME_BYTES = 4 * 1024 * 1024  # the store drops a connection that sends over 8 MiB
_FOREVER = timedelta(days=20)
_CONNECTING = timedelta(seconds=60)
_FEW_PEERS = 16

_Envelope: TypeAlias = tuple[bytes, tuple[str, int] | None, list[int]]
"""An encoded message, the address from which to fetch its blobs, and their tickets."""


class Signer:
    """Signs the frames that one host sends, and verifies those that it receives."""

    def __init__(self, key: bytes, host: int) -> None:
        self._key = key
        self._host = host
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._inboxes: dict[int, str] = {}
        self._parts: dict[int, list[bytes]] = {}

    def inbox(self, host: int) -> str:
        """Returns the name of a host's queue, which only holders of the key can work out."""
        if host not in self._inboxes:
            self._inboxes[host] = hmac.digest(self._key, b"inbox %d" % host, "sha256").hex()[:32]
        return self._inboxes[host]

    def seal(self, recipient: int, body: bytes) -> Iterator[bytes]:
        """Splits a message into numbered, signed frames."""
        for start in range(0, len(body), MAX_FRAME_BYTES):
            end = start + MAX_FRAME_BYTES
            self._sent[recipient] += 1
            header = _HEADER.pack(self._host, recipient, self._sent[recipient], end < len(body))
            signed = header + body[start:end]
            yield hmac.digest(self._key, signed, "sha256") + signed

    def open(self, frame: bytes) -> tuple[int, bytes] | None:
        """Returns the sender and the body, if this frame is genuine and completes a message."""
        signature, signed = frame[:_SIGNATURE_BYTES], frame[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, hmac.digest(self._key, signed, "sha256")):
            count_dropped("bad signature")
            return None
        sender, recipient, sequence, more = _HEADER.unpack_from(signed)
        if recipient != self._host:
            count_dropped("wrong recipient")
            return None
        # After a missing frame, all the sender's later frames are dropped, and it seems lost.
        if sequence != self._received[sender] + 1:
            count_dropped("out of sequence")
            return None
        self._received[sender] = sequence
        self._parts.setdefault(sender, []).append(signed[_HEADER.size :])
        return None if more else (sender, b"".join(self._parts.pop(sender)))


def serve_store(address: str, timeout: timedelta = _FOREVER) -> TCPStore:
    """Starts a TCPStore on a free port of one interface. By default it would listen on all."""
    listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    port, fd = listener.getsockname()[1], listener.detach()
    return TCPStore(
        address, port, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=fd
    )


class StoreLink:
    """A host's connection to the store. Store calls can hang, so they run on its own threads."""

    def __init__(
        self,
        store: ConnectionInfo,
        host: int,
        address: str,
        lost_hosts: Container[int],
        receive: Callable[[int, Message], None],
    ) -> None:
        key = bytes.fromhex(store.key)
        self.broken = threading.Event()
        self.blobs = BlobExchange(address, key)
        self._server_address = store.address, store.port
        self._signer = Signer(key, host)
        self._host = host
        self._lost_hosts = lost_hosts
        self._receive = receive
        self._outbox: SimpleQueue[tuple[int, list[_Envelope] | None] | None] = SimpleQueue()
        self._holding = threading.Lock()
        self._held: dict[int, list[_Envelope]] = {}
        self._open_batches = 0
        self.peers: set[int] = set()

    def start(self) -> None:
        for work in (self._send_all, self._receive_all):
            threading.Thread(target=self._connected, args=(work,), daemon=True).start()

    def close(self) -> None:
        """Asks the threads to end, which they do as soon as the store responds."""
        self._outbox.put((self._host, None))
        self._outbox.put(None)
        self.blobs.close()

    def send(self, host: int, message: Message) -> None:
        if host not in self._lost_hosts:
            self.peers.add(host)
            body, blobs = encode(message)
            tickets = [self.blobs.offer(host, blob) for blob in blobs]
            envelope = (body, self.blobs.server_address if blobs else None, tickets)
            with self._holding:
                if self._open_batches and not isinstance(message, Heartbeat):
                    self._held.setdefault(host, []).append(envelope)
                else:
                    self._outbox.put((host, [envelope]))

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Holds back what is sent in the block, and then sends it as one frame for each host.

        Nothing in the block may wait for an answer. Order is kept only within each host.
        """
        with self._holding:
            self._open_batches += 1
        try:
            yield
        finally:
            with self._holding:
                self._open_batches -= 1
                if not self._open_batches:
                    for held in self._held.items():
                        self._outbox.put(held)
                    self._held = {}

    def _connected(self, work: Callable[[TCPStore], None]) -> None:
        try:
            store = TCPStore(*self._server_address, timeout=_CONNECTING)
            store.set_timeout(_FOREVER)
            work(store)
        except DistError:
            pass
        finally:
            self.broken.set()

    def _send_all(self, store: TCPStore) -> None:
        while sending := self._outbox.get():
            host, envelopes = sending
            for frame in self._signer.seal(host, pickle.dumps(envelopes)):
                store.queue_push(self._signer.inbox(host), frame)

    def _receive_all(self, store: TCPStore) -> None:
        for frame in self._frames(store):
            if opened := self._signer.open(frame):
                if (envelopes := pickle.loads(opened[1])) is None:
                    return
                for envelope in envelopes:
                    self._unwrap(opened[0], *envelope)

    def _frames(self, store: TCPStore) -> Iterator[bytes]:
        inbox = self._signer.inbox(self._host)
        while True:
            yield store.queue_pop(inbox)
            # A blocking pop costs an extra round trip, so a backlog is popped without blocking.
            while len(self.peers) > _FEW_PEERS and (piled_up := store.queue_len(inbox)):
                for _ in range(piled_up):
                    yield store.queue_pop(inbox, block=False)

    def _unwrap(
        self, sender: int, body: bytes, server: tuple[str, int], tickets: list[int]
    ) -> None:
        fetch = partial(self.blobs.fetch, sender, server)
        self._receive(sender, decode(body, lambda spans: fetch(tickets.pop(0), spans)))
