"""A TCP store's queues, for a thousand clients on one thread.

It makes the same requests as torch's client, which would need a thread for each.
"""

import socket
import struct

_VALIDATE, _WAIT, _PUSH, _POP = b"\x00", b"\x06", b"\x0e", b"\x0f"
_MAGIC = struct.pack("<I", 0x3C85F7CE)
_SIZE = struct.Struct("<Q")


def _sized(data):
    return _SIZE.pack(len(data)) + data


def _key(name):
    return _sized(b"/" + name.encode())


def _connect(place):
    connection = socket.create_connection(place)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.sendall(_VALIDATE + _MAGIC)
    return connection


class QueueClient:
    def __init__(self, place, inbox):
        self._outgoing, self.incoming = _connect(place), _connect(place)
        self._wait, self._pop = _WAIT + _SIZE.pack(1) + _key(inbox), _POP + _key(inbox)
        self._popped = None
        self.incoming.sendall(self._wait)

    def push(self, queue, value):
        self._outgoing.sendall(_PUSH + _key(queue) + _sized(value))

    def read(self):
        """When `incoming` is readable. Gives the next value of the inbox, once that is whole."""
        if not (data := self.incoming.recv(2**16)):
            raise ConnectionError("The store has closed.")
        if self._popped is None:  # the wait is over
            self._popped = b""
            self.incoming.sendall(self._pop)
            return None
        popped = self._popped = self._popped + data  # the queue's length, the value's, the value
        if len(popped) < 16 or len(popped) < 16 + _SIZE.unpack_from(popped, 8)[0]:
            return None
        self._popped = None
        self.incoming.sendall(self._wait)
        return popped[16:]
