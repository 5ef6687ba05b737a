"""Reports the nodes that are lost or return, and notices if the controller itself is cut off."""

import contextlib
import os

from monarch_slurm.controller.context import ControllerContext
from monarch_slurm.errors import SlurmError
from monarch_slurm.recovery.journal_owner import JournalOwner
from monarch_slurm.recovery.policy import is_majority
from monarch_slurm.rundir import events
from monarch_slurm.rundir.journal import DeposedError
from monarch_slurm.rundir.logs import tail
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.job import SlurmJob

_POLL_SECONDS = 2


class MembershipMonitor:
    """A node is lost if its agent falls silent, crashes, or does not join in time."""

    def __init__(
        self, context: ControllerContext, owner: JournalOwner, job: SlurmJob | None
    ) -> None:
        self._context, self._hub, self._owner, self._job = context, context.pool.hub, owner, job
        self._join_seconds = context.timeouts.unmeasured
        if context.state.has_restarted_in_job:  # the agents are already running
            self._join_seconds = max(context.recipe.recovery.heartbeat_timeout, 30)
        self._began = self._polled_at = context.clock.now()

    def poll(self) -> events.NodeLost | events.NodeReturned | None:
        """Raise DeposedError if this controller has lost touch with most nodes."""
        hub, nodes = self._hub, self._owner.policy_state.node_pool
        while hub.news:
            news = hub.news.popleft()
            if news.loss:
                self._require_majority()
                return self._owner.node_loss(news.node, news.name, news.loss)
            if news.node in nodes.lost:
                return events.NodeReturned(node=news.node, host=news.name)
        if len(hub.names) == nodes.nodes:
            return None
        missing = hub.never_joined() - nodes.lost
        # Until one agent has joined, all may be about to crash, and no node is to blame.
        for crash in self._context.state.job_crashes if hub.names else ():
            if crash.process == "agent" and crash.node is not None and crash.node in missing:
                return self._owner.node_loss(crash.node, "", "")
        if missing and self._context.clock.now() - self._began > self._join_seconds:
            log = tail(self._context.rundir.agent_log(node := min(missing)))
            reason = f"its agent did not join in {self._join_seconds:g} s.{log}"
            return events.NodeLost(node=node, host=_host_name(node), reason=reason)
        return self._reported_join_error(missing)

    def _reported_join_error(self, missing: set[int]) -> events.NodeLost | None:
        """Find a node whose agent has written down why it cannot join."""
        context, epoch = self._context, self._context.state.job_epoch
        if epoch is None or context.clock.now() - self._polled_at < _POLL_SECONDS:
            return None
        with contextlib.suppress(OSError):
            written = set(os.listdir(context.rundir.agent_join_error(epoch, 0).parent))
            for node in missing:
                if (path := context.rundir.agent_join_error(epoch, node)).name in written:
                    reason = path.read_text()
                    return events.NodeLost(node=node, host=_host_name(node), reason=reason)
        self._polled_at = context.clock.now()
        return None

    def _require_majority(self) -> None:
        """Raise DeposedError without a majority. Nodes yet to join count as reachable."""
        hub, nodes = self._hub, self._owner.policy_state.node_pool
        present = {*hub.hosts.copy(), *(hub.never_joined() - nodes.lost)} - hub.overdue()
        voters = nodes.nodes - len(nodes.lost)
        if self._job and not is_majority(len(present), voters, self._job.is_reachable):
            raise DeposedError("This controller no longer reaches most nodes, and stands down.")
        self._context.journal.require_current()


def _host_name(node: int) -> str:
    with contextlib.suppress(KeyError, IndexError, SlurmError):
        return commands.node_names(os.environ["SLURM_JOB_NODELIST"])[node]
    return f"node number {node}"
