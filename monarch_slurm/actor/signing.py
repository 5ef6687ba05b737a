"""Signs the frames that cross the store, and refuses all others before anything is unpickled."""

import hashlib
import hmac
import struct
from collections import Counter
from collections.abc import Iterator

from monarch_slurm.actor.doorway import count_dropped

_HEADER = struct.Struct("<IIQ?")  # sender, recipient, sequence number, whether more frames follow
_SIGNATURE_BYTES = hashlib.sha256().digest_size
MAX_FRAME_BYTES = 4 * 1024 * 1024  # the store drops a connection that sends over 8 MiB


class Signer:
    """One host's end of all its conversations."""

    def __init__(self, key: bytes, host: int) -> None:
        self._key = key
        self._host = host
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._inboxes: dict[int, str] = {}
        self._parts: dict[int, list[bytes]] = {}

    def inbox(self, host: int) -> str:
        """The name of a host's queue. The store lists no queues, so a stranger cannot find it."""
        if host not in self._inboxes:
            self._inboxes[host] = hmac.digest(self._key, b"inbox %d" % host, "sha256").hex()[:32]
        return self._inboxes[host]

    def seal(self, recipient: int, body: bytes) -> Iterator[bytes]:
        for start in range(0, len(body), MAX_FRAME_BYTES):
            end = start + MAX_FRAME_BYTES
            self._sent[recipient] += 1
            header = _HEADER.pack(self._host, recipient, self._sent[recipient], end < len(body))
            signed = header + body[start:end]
            yield hmac.digest(self._key, signed, "sha256") + signed

    def open(self, frame: bytes) -> tuple[int, bytes] | None:
        """The sender and the body, if this frame is genuine and completes a message."""
        signature, signed = frame[:_SIGNATURE_BYTES], frame[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, hmac.digest(self._key, signed, "sha256")):
            count_dropped("bad signature")
            return None
        sender, recipient, sequence, more = _HEADER.unpack_from(signed)
        if recipient != self._host:
            count_dropped("wrong recipient")
            return None
        # A gap means that someone took a frame from the queue. The sender then falls silent.
        if sequence != self._received[sender] + 1:
            count_dropped("out of sequence")
            return None
        self._received[sender] = sequence
        self._parts.setdefault(sender, []).append(signed[_HEADER.size :])
        return None if more else (sender, b"".join(self._parts.pop(sender)))
