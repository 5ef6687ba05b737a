"""The one process that writes a job's journal: it records events, and ends or requeues the run.

That is the controller while it lives. An agent or the launcher takes its place only to end or
requeue a job that has no controller.
"""

import logging
from collections.abc import Set
from dataclasses import replace
from functools import partial

from monarch_slurm.errors import SlurmError
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.recovery import policy
from monarch_slurm.recovery.observations import JobSignalled, Observation
from monarch_slurm.run.finish import announce, finish_run
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, clock, events
from monarch_slurm.rundir.crashes import read_crash_reports
from monarch_slurm.rundir.events import Event
from monarch_slurm.rundir.journal import DeposedError, Journal
from monarch_slurm.rundir.logs import tail
from monarch_slurm.rundir.outage import wait_for_filesystem
from monarch_slurm.slurm.commands import retry_while_unreachable
from monarch_slurm.slurm.job import SlurmJob, plan_exclusion, set_excluded_nodes

logger = logging.getLogger(__name__)


class JournalOwner:
    """Appends events to the journal, and keeps `state` and `policy_state` up to date with them."""

    def __init__(
        self, rundir: RunDir, state: RunState, recipe: Recipe, job: SlurmJob | None
    ) -> None:
        """Claim the journal as the freshly read `state` shows it, or raise DeposedError."""
        self.journal = Journal.claim(rundir, state.record)
        self.state = state
        self._limits = policy.Limits.of(recipe)
        self.policy_state = policy.replay((e for _, e in state.record.entries), self._limits)
        self._rundir = rundir
        self._job_epoch, self._silent_since = state.job_epoch, state.last_time
        self._batch_job = job if state.batch else None
        self._is_in_job = job is not None

    def record(self, observation: Observation) -> policy.Action | None:
        """Record what was observed, and return the policy's answer."""
        actions = [self.append(event) for event in policy.interpret(self.policy_state, observation)]
        return actions[-1] if actions else None

    def append(self, event: Event | JobSignalled) -> policy.Action | None:
        """Record one event that `policy.interpret` returned, and return the policy's answer."""
        if isinstance(event, Event):
            self.journal.append(event)
            self.state.apply(self.journal.epoch, event)
        self.policy_state, action = policy.decide(self.policy_state, event, self._limits)
        return action

    def would_give_up(self, failure: events.Failed) -> bool:
        """Whether the policy would answer this failure by failing the run. Nothing is recorded."""
        _, action = policy.decide(self.policy_state, failure, self._limits)
        return isinstance(action, policy.Finish) and action.state == "failed"

    def unrecorded_crashes(self) -> list[events.Crashed]:
        known = {crash.report for crash in self.state.job_crashes}
        return read_crash_reports(self._rundir, self._job_epoch, known)

    def record_crashes(self) -> policy.Action | None:
        """Copy the new crash reports into the journal. Return a Finish if one is a repeat."""
        actions = [self.record(crash) for crash in self.unrecorded_crashes()]
        return actions[-1] if actions else None

    def node_loss(self, node: int, host: str, reason: str) -> events.NodeLost:
        """Describe the loss of a node. If its agent crashed, that is given as the reason."""
        for crash in self.state.job_crashes:
            if (crash.process, crash.node) == ("agent", node):
                host, reason = crash.host, f"its agent died of {crash.signature}"
                break
        return events.NodeLost(node=node, host=host, reason=reason)

    def record_controller_loss(
        self, absent: Set[int], *, needs_new_job: bool
    ) -> policy.Action | None:
        """Record that the controller is gone, and with it the `absent` nodes."""
        state, rundir = self.state, self._rundir
        self.record_crashes()
        for node in sorted(absent - self.policy_state.node_pool.lost):
            name = state.node_names.get(node, f"node number {node}")
            self.record(self.node_loss(node, name, "it gave no answer"))
        host = state.controller.host if state.controller else None
        if crash := self._crash_behind_controller_loss():
            host = crash.host
            detail = f"The {crash.process} on {host} died of {crash.signature}."
        elif host:
            detail = f"The controller on {host} was lost.{tail(rundir.controller_log)}"
            if not state.has_restarted_in_job:  # the first controller dies with agent 0
                detail += tail(rundir.agent_log(0))
        else:
            logs = tail(rundir.agent_log(0)) + tail(rundir.controller_log)
            detail = f"The controller did not start.{logs}"
        lost = events.Failed(
            cause="controller_lost", step=0, detail=detail, host=host, needs_new_job=needs_new_job
        )
        return self._record_at_last_progress(lost)

    def record_reboot(self, rebooted: dict[int, str]) -> policy.Action | None:
        """Record that these nodes rebooted, upon which srun ended the agents on all the others."""
        self.record_crashes()
        for node in sorted(rebooted.keys() - self.policy_state.node_pool.lost):
            self.record(events.NodeLost(node=node, host=rebooted[node], reason="it rebooted"))
        node, host = min(rebooted.items())
        detail = f"Node {host} rebooted, and srun then ended the agents on all nodes."
        lost = events.Failed(
            cause="node_lost", step=0, detail=detail, host=host, node=node, needs_new_job=True
        )
        return self._record_at_last_progress(lost)

    def restart_or_leave(self, action: policy.Action | None) -> bool:
        """Carry out an action while no workers run. Return True if the run goes on in this job."""
        if isinstance(action, policy.Restart):
            self.record(events.Restarted(rung=action.rung))
            return True
        self.finish_or_requeue(action)
        return False

    def finish_or_requeue(self, action: policy.Action | None) -> None:
        """Carry out a Requeue or a Finish. The workers must be gone."""
        action, excluded = policy.final_action(action, self.record_crashes()), None
        if isinstance(action, policy.Requeue | policy.Finish) and action.suspect:
            excluded = self._plan_exclusion_of(action.suspect)
            if excluded:
                action = self.record(events.NodeExcluded(host=action.suspect))
        if isinstance(action, policy.Requeue):
            action = self._requeue(excluded)
        if isinstance(action, policy.Finish):
            final_state, error = action.state, action.error
            finished = finish_run(self._rundir, self.journal, final_state, error, quiet=True)
            self.state.apply(self.journal.epoch, finished)
            self._announce(finished)

    def _announce(self, event: events.Finished | events.Requeued) -> None:
        """Fire the hook once the event is on disk, which may mean waiting out an outage."""
        if not self.journal.flush() and not wait_for_filesystem(self._rundir):
            self.journal.flush()
        announce(self._rundir, event, stay=self._is_in_job)

    def _crash_behind_controller_loss(self) -> events.Crashed | None:
        """Find the crash of the controller itself, or of the agent that it died with."""
        last = self.state.controller
        for crash in self.state.job_crashes[self.state.answered_crashes :]:
            is_on_head = crash.host == last.host if last else crash.node == 0
            if crash.process == "controller" or (crash.process == "agent" and is_on_head):
                return crash
        return None

    def _record_at_last_progress(self, failure: events.Failed) -> policy.Action | None:
        last = self._rundir.read_progress()
        unnoticed = max(clock.now() - max(last.time, self._silent_since), 0)
        failure = replace(failure, step=last.step, training_seconds=last.training_seconds)
        return self.record(replace(failure, unnoticed=unnoticed))

    def _plan_exclusion_of(self, suspect: str) -> list[str] | None:
        """Return the hosts to exclude from the next job, or None if it needs the `suspect`."""
        if not self._batch_job:
            return None
        plan = partial(plan_exclusion, self._batch_job, self._rundir)
        try:
            hosts = retry_while_unreachable(lambda: plan([*self.state.bad_hosts, suspect]))
        except SlurmError as error:
            logger.warning("Cannot tell whether the run can do without %s: %s", suspect, error)
            return None
        return hosts if suspect in hosts else None

    def _requeue(self, excluded: list[str] | None) -> policy.Action | None:
        """Requeue the job or submit a successor. If the run ends instead, return that action."""
        if request := pending_request(self._rundir, self.state.launch_epoch):
            return self.record(request)
        # Outside a batch job, the process that started the agents starts them again.
        job = self._batch_job
        outcome = self._ask_for_next_job(job) if job else events.Requeued()
        requeued = outcome if isinstance(outcome, events.Requeued) else None
        if isinstance(outcome, events.JobQueued):
            self.record(requeued := events.Requeued())
        action = self.record(outcome)
        if job and not action and (bad := self.state.bad_hosts):
            job_id = outcome.job_id if isinstance(outcome, events.JobQueued) else job.id
            try:
                set_excluded_nodes(job_id, excluded or plan_exclusion(job, self._rundir, bad))
            except SlurmError as error:
                logger.warning("Cannot keep job %s off the bad nodes: %s", job_id, error)
        if requeued:
            self._announce(requeued)
        return action

    def _ask_for_next_job(self, job: SlurmJob) -> Event:
        def attempt() -> Event:
            self.journal.require_current()
            has_lost = self.state.has_lost_first_node
            return job.requeue_or_resubmit(self._rundir, has_lost_first_node=has_lost)

        try:
            return retry_while_unreachable(attempt)
        except SlurmError as error:
            return events.Aborted(
                error=f"Job {job.id} could neither be requeued nor submit a successor: "
                f"{error}\nStart the run again to resume it."
            )


def pending_request(rundir: RunDir, launch_epoch: int) -> Event | None:
    """Return a person's request to cancel or stop the run, if there is one."""
    if rundir.requested("cancel", launch_epoch):
        return events.CancelRequested()
    return events.StopRequested() if rundir.requested("stop", launch_epoch) else None


def finish_orphaned_job(
    rundir: RunDir,
    job_epoch: int,
    recipe: Recipe,
    job: SlurmJob | None,
    cause: Event | None = None,
    absent: Set[int] = frozenset(),
    *,
    can_restart: bool = False,
) -> bool:
    """End or requeue a job that has no controller, unless another process does so meanwhile.

    With `can_restart`, it may instead return True: the caller must then restart the job's agents.
    """
    seen = RunState.read(rundir)

    def ask_slurm() -> Event | None:
        is_open = cause is None and RunState.read(rundir).record.epoch == seen.record.epoch
        if not (job and is_open and seen.job_epoch == job_epoch):
            return None
        return job.ending(job.info(), has_lost_first_node=seen.has_lost_first_node or 0 in absent)

    try:
        ending = retry_while_unreachable(ask_slurm)
        rebooted = _rebooted_nodes(job, seen) if job and not (cause or ending) else {}
        state = RunState.read(rundir)
        if state.job_epoch != job_epoch or state.record.epoch != seen.record.epoch:
            return False
        owner = JournalOwner(rundir, state, recipe, job)
        action = owner.record(ending) if ending else None
        if cause:
            action = owner.record(cause)
        elif rebooted:
            action = owner.record_reboot(rebooted)
        elif ending is None or isinstance(ending, events.Interrupted):
            stays = can_restart and policy.can_restart_agents(owner.policy_state)
            action = owner.record_controller_loss(absent, needs_new_job=not stays)
        return owner.restart_or_leave(action)
    except (DeposedError, SlurmError) as error:
        logger.info("Leaving the job's ending to another process: %s", error)
        return False


def _rebooted_nodes(job: SlurmJob, state: RunState) -> dict[int, str]:
    try:
        is_alive = state.job_epoch is not None
        return job.rebooted_nodes(state.owner.time) if state.owner and is_alive else {}
    except SlurmError as error:  # the job must still be ended or requeued
        logger.warning("Cannot tell whether a node has rebooted: %s", error)
        return {}
