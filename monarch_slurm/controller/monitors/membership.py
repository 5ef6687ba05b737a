"""Turns the comings and goings of nodes into events, and notices when we are the ones cut off."""

import contextlib
import os
import time

from monarch_slurm.controller.context import ControllerContext
from monarch_slurm.controller.monitors.hangs import UNMEASURED_SECONDS
from monarch_slurm.errors import SlurmError
from monarch_slurm.recovery.journal_owner import JournalOwner
from monarch_slurm.recovery.policy import is_majority
from monarch_slurm.rundir import events
from monarch_slurm.rundir.events import Event
from monarch_slurm.rundir.journal import DeposedError
from monarch_slurm.rundir.logs import tail
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.job import SlurmJob

_LOOK_SECONDS = 2


class MembershipMonitor:
    def __init__(
        self,
        setting: ControllerContext,
        authority: JournalOwner,
        job: SlurmJob | None,
        job_epoch: int,
        *,
        is_first: bool,
    ) -> None:
        self._setting = setting
        self._authority = authority
        self._job = job
        patience = setting.stored.recipe.recovery.heartbeat_timeout
        self._patience = UNMEASURED_SECONDS if is_first else max(patience, 30)
        self._began = self._looked_at = time.monotonic()
        self._job_epoch = job_epoch

    def next_event(self) -> Event | None:
        hub, lost = self._setting.hub, self._authority.standing.node_pool.lost
        while hub.news:
            news = hub.news.popleft()
            if news.loss:
                self._require_majority()
                loss = events.NodeLost(node=news.node, host=news.name, reason=news.loss)
                return self._authority.explain(loss)
            if news.node in lost:
                return events.NodeReturned(node=news.node, host=news.name)
        # Until one agent has joined, all may be about to crash, and no node is to blame.
        for crash in self._authority.crashes if hub.names else ():
            node = crash.node if crash.process == "agent" else None
            if node is not None and node not in hub.names and node not in lost:
                return self._authority.explain(events.NodeLost(node=node, host="", reason=""))
        if time.monotonic() - self._began > self._patience:
            for node in hub.never_joined() - lost:
                log = tail(self._setting.rundir.agent_log(node))
                reason = f"its agent did not join in {self._patience:g} s.{log}"
                return events.NodeLost(node=node, host=self._name_of(node), reason=reason)
        return (
            self._excused() if len(hub.names) < self._authority.standing.node_pool.nodes else None
        )

    def _excused(self) -> events.NodeLost | None:
        """A node whose agent has said why it will not join."""
        if time.monotonic() - self._looked_at < _LOOK_SECONDS:
            return None
        setting, lost = self._setting, self._authority.standing.node_pool.lost
        with contextlib.suppress(OSError):
            written = set(os.listdir(setting.rundir.agent_join_error(self._job_epoch, 0).parent))
            for node in setting.hub.never_joined() - lost:
                if (
                    excuse := setting.rundir.agent_join_error(self._job_epoch, node)
                ).name in written:
                    host = self._name_of(node)
                    return events.NodeLost(node=node, host=host, reason=excuse.read_text())
        self._looked_at = time.monotonic()
        return None

    def _name_of(self, node: int) -> str:
        with contextlib.suppress(KeyError, IndexError, SlurmError):
            return commands.node_names(os.environ["SLURM_JOB_NODELIST"])[node]
        return f"node number {node}"

    def _not_known_gone(self) -> set[int]:
        """Those that have yet to join count as present."""
        hub, lost = self._setting.hub, self._authority.standing.node_pool.lost
        return {*hub.hosts.copy(), *(hub.never_joined() - lost)}

    def _require_majority(self) -> None:
        hub, node_pool = self._setting.hub, self._authority.standing.node_pool
        heard, voters = (
            len(self._not_known_gone() - hub.overdue()),
            node_pool.nodes - len(node_pool.lost),
        )
        if self._job and not is_majority(heard, voters, self._job.is_reachable):
            raise DeposedError("This controller no longer reaches most nodes, and stands down.")
        self._authority.journal.require_current()
