"""Messages over the private socket pair between a relay and one of its procs."""

import errno
import socket
import struct
import threading
import time
from collections import deque

from monarch_slurm.actor.transport.messages import Message, decode, encode
from monarch_slurm.actor.transport.serialization import Blob, Spans

__uninterruptible__ = True  # stopping an actor never raises an exception in this module's code

_LENGTH = struct.Struct("<Q")
_DESCRIPTOR = struct.Struct("i")
_EMPTY_FRAME = _LENGTH.pack(0)  # carries a blob's descriptor, ahead of its message
_READ_BYTES = 64 * 1024
_ANCILLARY_BYTES = socket.CMSG_SPACE(_DESCRIPTOR.size)
_NO_SIGPIPE = int(socket.MSG_NOSIGNAL)
_NONBLOCKING = int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
_NOT_INHERITED = int(socket.MSG_CMSG_CLOEXEC)


class Pipe:
    """One end of the pair. Any thread may send, and none blocks, even if the peer is frozen."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._lock = threading.Lock()
        self._backlog: deque[bytes | Blob] = deque()
        self._received = bytearray()
        self._descriptors: deque[int] = deque()

    def send(self, message: Message) -> None:
        body, blobs = encode(message)
        with self._lock:
            items: list[bytes | Blob] = [*blobs, _LENGTH.pack(len(body)) + body]
            for item in items:
                if self._backlog:
                    self._backlog.append(item)
                elif rest := self._write(item, _NONBLOCKING):
                    self._backlog.append(rest)
                    threading.Thread(target=self._send_backlog, daemon=True).start()

    def flush(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while self._backlog and time.monotonic() < deadline:
            time.sleep(0.005)

    def _write(self, item: bytes | Blob, flags: int) -> bytes | Blob:
        """Writes as much of the item as the socket takes, and returns the rest."""
        try:
            if isinstance(item, bytes):
                return item[self.connection.send(item, flags) :]
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(item.descriptor))
            return _EMPTY_FRAME[self.connection.sendmsg([_EMPTY_FRAME], [rights], flags) :]
        except OSError as error:
            # Any other error means that the peer is gone, which the relay reports.
            return item if error.errno in (errno.EAGAIN, errno.ETOOMANYREFS) else b""

    def _send_backlog(self) -> None:
        backlog = self._backlog
        while True:
            with self._lock:
                frames, size = [], 0
                while backlog and size < _READ_BYTES and isinstance(frame := backlog[0], bytes):
                    frames.append(frame)
                    size += len(backlog.popleft())
                if frames:
                    backlog.appendleft(b"".join(frames))
                item = backlog[0]
            while item := self._write(item, _NO_SIGPIPE):
                time.sleep(0.001)
            with self._lock:
                backlog.popleft()
                if not backlog:
                    return

    def receive(self, flags: int = 0) -> list[Message]:
        """Reads once, and returns the complete messages. Raises EOFError if the peer is gone."""
        try:
            data, ancillary, _, _ = self.connection.recvmsg(
                _READ_BYTES, _ANCILLARY_BYTES, flags | _NOT_INHERITED
            )
        except BlockingIOError:
            raise
        except OSError:
            raise EOFError from None
        if not data:
            raise EOFError
        for _, _, descriptor in ancillary:
            self._descriptors += _DESCRIPTOR.unpack(descriptor)
        received = self._received
        received += data
        messages, start = [], 0
        while (body := start + _LENGTH.size) <= len(received):
            end = body + _LENGTH.unpack_from(received, start)[0]
            if len(received) < end:
                break
            if end > body:
                messages.append(decode(received[body:end], self._next_blob))
            start = end
        del received[:start]
        return messages

    def _next_blob(self, spans: Spans) -> Blob:
        if not self._descriptors:
            raise OSError(errno.EMFILE, "No file descriptor is free for a large value")
        return Blob(self._descriptors.popleft(), spans)
