"""Collects the deaths and exceptions of a generation's workers, and reports their first cause."""

from collections.abc import Callable

from monarch_slurm.actor import MeshFailure
from monarch_slurm.controller import diagnosis
from monarch_slurm.controller.context import ControllerContext, GenerationView
from monarch_slurm.recovery.policy import PolicyState
from monarch_slurm.rundir import events

_NeedsNode = Callable[[int, bool], bool]


class FailureMonitor:
    """Holds back failures that only follow from a lost peer, until the root cause arrives."""

    def __init__(self, context: ControllerContext) -> None:
        self._context = context
        self._failures: list[tuple[float, MeshFailure]] = []
        self._losses: list[events.NodeLost] = []

    def note_failure(self, failure: MeshFailure) -> None:
        """Any thread may call this."""
        self._failures.append((self._context.clock.now(), failure))

    def note_loss(self, loss: events.NodeLost) -> None:
        self._losses.append(loss)

    def poll(
        self, view: GenerationView, state: PolicyState, step: int, needs: _NeedsNode
    ) -> events.Failed | events.Aborted | None:
        """`step` is the run's last known one, and `needs` is the generation's `needs_node`."""
        heard, heartbeat = self._failures.copy(), self._context.recipe.recovery.heartbeat_timeout
        names = view.host_names
        earlier_losses = [  # these came just after the generation's members were chosen
            events.NodeLost(node=n, host=names.get(n, "?"), reason="it had just been lost")
            for n in state.node_pool.lost | state.node_pool.unfit
        ]
        for loss in (*self._losses, *earlier_losses):
            if needs(loss.node, bool(heard)):
                return diagnosis.node_failure(loss, view, heartbeat)
        if not heard:
            return None
        failures, waited = [f for _, f in heard], self._context.clock.now() - heard[0][0]
        # A rank can report a lost peer up to a heartbeat timeout before that node counts as lost.
        if waited < heartbeat + 2 and all(diagnosis.is_victim(f, view) for f in failures):
            return None
        cause = diagnosis.first_cause(failures, view)
        if isinstance(cause, events.Failed) and cause.node is not None:
            # When an error comes again on one node, the others may be about to raise it too.
            is_repeat = state.is_repeat(cause.step or step, cause.signature)
            is_early = waited < self._context.timeouts.same_error_elsewhere
            if is_repeat and is_early and len({*view.members}) > 1:
                return None
        return cause
