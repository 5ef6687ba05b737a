"""Messages over the private socket pair between a relay and one of its procs."""

import pickle
import socket
import struct
import threading
from collections import deque

from monarch_slurm.actor.messages import Message

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 64 * 1024


class Pipe:
    """Any thread may send, and never blocks: a frozen proc must not hold up its relay."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._lock = threading.Lock()
        self._backlog: deque[memoryview] = deque()
        self._received = bytearray()

    def send(self, message: Message) -> None:
        body = pickle.dumps(message)
        frame = _LENGTH.pack(len(body)) + body
        with self._lock:
            sent = 0
            if not self._backlog:
                try:
                    sent = self.connection.send(frame, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
                except BlockingIOError:
                    pass
                except OSError:
                    return  # the other end is gone, which its watcher reports
                if sent == len(frame):
                    return
                threading.Thread(target=self._send_backlog, daemon=True).start()
            self._backlog.append(memoryview(frame)[sent:])

    def _send_backlog(self) -> None:
        with self._lock:
            frame = self._backlog[0]
        while True:
            try:
                self.connection.sendall(frame, socket.MSG_NOSIGNAL)
            except OSError:
                return
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    return
                frame = self._backlog[0]

    def receive(self, flags: int = 0) -> list[Message]:
        """The messages that one read completes. Raises EOFError when the other end is gone."""
        try:
            data = self.connection.recv(_READ_BYTES, flags)
        except BlockingIOError:
            raise
        except OSError:
            data = b""
        if not data:
            raise EOFError
        received = self._received
        received += data
        messages = []
        while len(received) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(received)[0]
            if len(received) < end:
                break
            messages.append(pickle.loads(received[_LENGTH.size : end]))
            del received[:end]
        return messages
