"""The process groups between replicas, on a thread of their own so that they can be left behind.

A gloo collective cannot be interrupted. The thread stays in it until a peer's socket closes or the
time is up, and then lets go of the groups, which frees the peers that still wait.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from monarch_slurm import compat

_TIMEOUT = timedelta(days=1)
"""The longest that replicas wait for each other, whatever `recovery.hang_timeout` allows."""


class AbortableGroups:
    def __init__(self, device: torch.device) -> None:
        self.groups: dict[str, Any] = {}
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "courier")
        self._last: Future[None] | None = None
        self._is_abandoned = False

    def connect(self, place: tuple[str, int], seats: dict[str, tuple[int, int]]) -> None:
        """In the background. `seats` has this rank's number and the size, by the group's name."""

        def connect() -> None:
            store = dist.TCPStore(*place, timeout=_TIMEOUT)
            for name, (rank, size) in seats.items():
                own = dist.PrefixStore(name, store)
                if self._stream:
                    self.groups[name] = compat.nccl_process_group(own, rank, size, _TIMEOUT)
                else:
                    self.groups[name] = dist.ProcessGroupGloo(own, rank, size, _TIMEOUT)

        self.submit(connect)

    def submit(self, work: Callable[[], object]) -> Future[None]:
        """It follows what the device has been given so far, and fails if earlier work has."""
        given = torch.cuda.current_stream().record_event() if self._stream else None
        earlier = self._last

        def carry_out() -> None:
            if earlier:
                earlier.result()
            if self._is_abandoned:
                raise ConnectionAbortedError
            if not (self._stream and given):
                work()
                return
            torch.cuda.set_device(self._device)
            given.synchronize()  # on the host, so that a stuck GPU shows as work that never starts
            with torch.cuda.stream(self._stream):
                work()
                self._stream.synchronize()

        self._last = self._thread.submit(carry_out)
        return self._last

    @property
    def is_idle(self) -> bool:
        return self._last is None or self._last.done()

    def abandon(self) -> None:
        """Returns at once. On RCCL, work in flight may then give other ranks garbage."""
        if self._is_abandoned:
            return
        self._is_abandoned, self._last = True, None
        for group in list(self.groups.values()) if self._stream else ():
            threading.Thread(target=_abort, args=(group,), daemon=True).start()
        self._thread.submit(self.groups.clear)
        self._thread.shutdown(wait=False)


def _abort(group: Any) -> None:
    """It may never return. The controller's deadline then restarts all workers."""
    with contextlib.suppress(RuntimeError):
        group.abort()
