"""Lets the controller take back the steps that it has granted and that no rank has begun.

A worker's calls queue up behind its steps, so `hold_steps` and `limit_steps` run on threads of
their own. The controller first holds every rank at the start of its next step, and learns which
step each has begun. The latest of those is the first at which all can stop, and becomes the limit.
This needs no collective and no wait for the GPU. The module must not import torch.
"""

import sys
import threading
from typing import TypeAlias

Revocation: TypeAlias = tuple[int, int]
"""The generation, and the number of this attempt within it. Threads may run out of order."""


class StepGate:
    """Says whether this process may begin a step that it was granted."""

    def __init__(self) -> None:
        self.has_refused = False
        """True from a refused step until `reopen`. The calls in between were for later steps."""
        self._changed = threading.Condition()
        self._begun = 0
        self._limit = sys.maxsize
        self._held: Revocation = (0, 0)
        self._decided: Revocation = (0, 0)

    def may_begin(self, step: int) -> bool:
        """Call this before each step. While the ranks are held, it waits for the limit."""
        with self._changed:
            self._changed.wait_for(lambda: self._decided >= self._held)
            if step > self._limit:
                self.has_refused = True
            else:
                self._begun = step
            return not self.has_refused

    def begin_generation(self, generation: int) -> None:
        """Forget the revocations of earlier generations, which a failure may have cut short."""
        self.limit((generation, 0), 0)
        self.reopen((generation, 0))

    def hold(self, revocation: Revocation) -> int:
        with self._changed:
            self._held = max(self._held, revocation)
            return self._begun

    def limit(self, revocation: Revocation, last_step: int) -> None:
        with self._changed:
            if revocation > self._decided:
                self._decided, self._limit = revocation, last_step
                self._changed.notify_all()

    def reopen(self, revocation: Revocation) -> int:
        """Lift the limit and return it. Call it between steps, after the last revoked call."""
        with self._changed:
            self._changed.wait_for(lambda: self._decided >= revocation)
            limit, self._limit, self.has_refused = self._limit, sys.maxsize, False
            return limit


STEP_GATE = StepGate()


def hold_steps(revocation: Revocation) -> int:
    """Begin no step until `limit_steps`. Return the last step that was begun, or 0."""
    return STEP_GATE.hold(revocation)


def limit_steps(revocation: Revocation, last_step: int) -> None:
    """Go on up to `last_step`, and refuse the later steps that have been granted so far."""
    STEP_GATE.limit(revocation, last_step)
