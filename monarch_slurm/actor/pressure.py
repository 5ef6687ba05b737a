"""Back-pressure: a sender waits when it is too far ahead of a receiver.

Nothing is acknowledged message by message. Now and then the sender puts a marker behind what it has
sent, and it keeps only so many markers unanswered.
"""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from monarch_slurm.actor.future import Future
from monarch_slurm.actor.payload import Payload

MARKERS = 8
BYTES_A_MARKER = 128 * 1024 * 1024
MESSAGES_A_MARKER = 8192
BLOBS_A_MARKER = 16  # each holds a file descriptor
PATIENCE_SECONDS = 600
_WARN_SECONDS = 10


class Throttle:
    def __init__(self, receiver: str, mark: Callable[[], Future[Any]]) -> None:
        self._receiver = receiver
        self._mark = mark
        self._load = 0
        self._markers: deque[Future[Any]] = deque()

    def admit(self, payload: Payload) -> None:
        """Call before sending."""
        if self._load >= BYTES_A_MARKER:
            self._make_room()
            self._load = 0
            self._markers.append(self._mark())
        count = MESSAGES_A_MARKER if isinstance(payload, bytes) else BLOBS_A_MARKER
        self._load += max(len(payload), BYTES_A_MARKER // count)

    def _make_room(self) -> None:
        for marker in list(self._markers)[: 1 - MARKERS]:
            if not marker._wait(min(_WARN_SECONDS, PATIENCE_SECONDS)):
                print(f"Waiting for {self._receiver}, whose queue is full.", file=sys.stderr)
                if not marker._wait(PATIENCE_SECONDS):
                    raise TimeoutError(
                        f"The queue of {self._receiver} has been full for {PATIENCE_SECONDS} s. "
                        "`monarch-slurm stacks` shows what the receiver is doing."
                    )
        self._markers = deque(marker for marker in self._markers.copy() if not marker._is_ready())
