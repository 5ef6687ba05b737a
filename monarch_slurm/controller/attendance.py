"""Turns the comings and goings of nodes into events, and notices when we are the ones cut off."""

import time

from monarch_slurm import events
from monarch_slurm.controller.authority import Authority
from monarch_slurm.controller.setting import Setting
from monarch_slurm.controller.watchdog import UNMEASURED_SECONDS
from monarch_slurm.events import Event
from monarch_slurm.journal import DeposedError
from monarch_slurm.report.logs import tail
from monarch_slurm.slurm.job import Job


class Attendance:
    def __init__(
        self, setting: Setting, authority: Authority, job: Job | None, *, is_first: bool
    ) -> None:
        self._setting = setting
        self._authority = authority
        self._job = job
        self._named: set[int] = set()
        patience = setting.stored.recipe.recovery.heartbeat_timeout
        self._patience = UNMEASURED_SECONDS if is_first else max(patience, 30)
        self._began = time.monotonic()

    def next_event(self) -> Event | None:
        hub, lost = self._setting.hub, self._authority.standing.roster.lost
        while hub.news:
            news = hub.news.popleft()
            if news.loss:
                self._require_majority()
                return events.NodeLost(node=news.node, host=news.name, reason=news.loss)
            if news.node in lost:
                return events.NodeReturned(node=news.node, host=news.name)
        if time.monotonic() - self._began > self._patience:
            for node in set(hub.missing()) - lost - hub.names.keys():
                log = tail(self._setting.rundir.agent_log(node))
                reason = f"its agent did not join in {self._patience:g} s.{log}"
                return events.NodeLost(node=node, host=f"number {node}", reason=reason)
        return None

    def _require_majority(self) -> None:
        hub, roster = self._setting.hub, self._authority.standing.roster
        heard = len(hub.hosts.keys() - hub.overdue())
        if (
            2 * heard <= roster.nodes - len(roster.lost)
            and self._job
            and not self._job.is_reachable()
        ):
            raise DeposedError("This node reaches neither most others nor Slurm, and stands down.")
        self._authority.journal.require_current()
