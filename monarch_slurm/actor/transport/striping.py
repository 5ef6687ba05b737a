"""Shares out the pieces of one large transfer among several routes to the same process."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from monarch_slurm.actor.transport.connection_pool import Route

PIECE_BYTES = 16 * 2**20
_AVOID_SECONDS = 300

_failed_at: dict[Route, float] = {}


class StripedTransfer:
    """Each route takes the next piece when it has finished its last, so a fast one carries more.

    `move(route, offset, size)` transfers one piece. Only the main route must work. If another
    fails, its piece is moved again, and the route is avoided for a while.
    """

    def __init__(self, size: int, move: Callable[[Route, int, int], None]) -> None:
        self._move = move
        self._pieces = deque(
            (at, min(PIECE_BYTES, size - at)) for at in range(0, size, PIECE_BYTES)
        )
        self._changed = threading.Condition()
        self._moving = 0
        self._has_ended = False

    def run(self, main: Route, others: Sequence[Route]) -> None:
        """Moves all pieces. Once it has returned or raised, no route touches the memory again."""
        for route, failed_at in _failed_at.copy().items():
            if time.monotonic() - failed_at > _AVOID_SECONDS:
                _failed_at.pop(route, None)
        for route in others:
            if route not in _failed_at:
                threading.Thread(target=self._help, args=(route,), daemon=True).start()
        try:
            self._move_pieces(main)
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.wait_for(lambda: not self._moving)

    def _help(self, route: Route) -> None:
        try:
            self._move(route, 0, 0)  # so that a route which leads nowhere holds up no piece
            self._move_pieces(route)
        except OSError as error:
            if route not in _failed_at:
                print(
                    f"Transfers will avoid the route from {route.source} to {route.server[0]} for "
                    f"{_AVOID_SECONDS} s: {error!r}",
                    file=sys.stderr,
                )
            _failed_at[route] = time.monotonic()
        except RuntimeError:
            pass  # the server has refused, and will refuse the main route too

    def _move_pieces(self, route: Route) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pieces or not self._moving)
                if self._has_ended or not self._pieces:
                    return
                piece = self._pieces.popleft()
                self._moving += 1
            is_moved = False
            try:
                self._move(route, *piece)
                is_moved = True
            finally:
                with self._changed:
                    if not is_moved:
                        self._pieces.append(piece)
                    self._moving -= 1
                    self._changed.notify_all()
