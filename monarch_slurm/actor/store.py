"""Carries messages between hosts through a torch TCPStore, with one queue for each host."""

import pickle
import socket
import threading
from collections.abc import Callable
from datetime import timedelta
from queue import SimpleQueue

from torch.distributed import DistError, TCPStore

from monarch_slurm.actor.messages import Message
from monarch_slurm.actor.signing import Signer

_FOREVER = timedelta(days=20)


def serve_store(address: str, timeout: timedelta = _FOREVER) -> TCPStore:
    """A store on a free port of one interface. Left to itself, it would listen on all."""
    listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return TCPStore(
        address,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


class StoreLink:
    """Only its own threads touch the store, since a frozen store blocks its clients for ever."""

    def __init__(
        self,
        address: str,
        port: int,
        signer: Signer,
        host: int,
        receive: Callable[[int, Message], None],
    ) -> None:
        self.broken = threading.Event()
        self._place = address, port
        self._signer = signer
        self._host = host
        self._receive = receive
        self._outbox: SimpleQueue[tuple[int, bytes]] = SimpleQueue()

    def start(self) -> None:
        for work in (self._send_all, self._receive_all):
            threading.Thread(target=self._connected, args=(work,), daemon=True).start()

    def send(self, host: int, message: Message) -> None:
        self._outbox.put((host, pickle.dumps(message)))

    def _connected(self, work: Callable[[TCPStore], None]) -> None:
        try:
            work(TCPStore(*self._place, timeout=_FOREVER))
        except DistError:
            pass
        finally:
            self.broken.set()

    def _send_all(self, store: TCPStore) -> None:
        while True:
            host, body = self._outbox.get()
            for frame in self._signer.seal(host, body):
                store.queue_push(f"inbox/{host}", frame)

    def _receive_all(self, store: TCPStore) -> None:
        while True:
            if opened := self._signer.open(store.queue_pop(f"inbox/{self._host}")):
                sender, body = opened
                self._receive(sender, pickle.loads(body))
