"""Whoever holds the journal: records events, asks the policy, and ends or requeues the run.

That is the controller while it lives. A survivor takes its place only to end the job properly.

Answers the loss of a controller: for its successor, or to end a job that will have none.
"""

import contextlib
from collections.abc import Set
from dataclasses import replace
from functools import partial

from monarch_slurm.errors import SlurmError
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.recovery import policy
from monarch_slurm.run import finish
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, clock, events
from monarch_slurm.rundir.crashes import read_crash_reports
from monarch_slurm.rundir.events import Event
from monarch_slurm.rundir.journal import DeposedError, Journal
from monarch_slurm.rundir.logs import tail
from monarch_slurm.rundir.outage import wait_for_filesystem
from monarch_slurm.slurm.commands import retry_while_unreachable
from monarch_slurm.slurm.job import SlurmJob, plan_exclusion, set_excluded_nodes


class JournalOwner:
    def __init__(
        self, rundir: RunDir, history: RunState, recipe: Recipe, job: SlurmJob | None
    ) -> None:
        """Claims the journal's next epoch, or raises DeposedError."""
        self.journal = Journal.claim(rundir, history.record)
        self.standing = standing_of(history, recipe)
        self.has_lost_first_node = history.has_lost_first_node
        self.crashes = [*history.job_crashes]
        """Those recorded in this job."""
        self._job_epoch = history.job_epoch
        self._rundir = rundir
        self._launch_epoch = history.launch_epoch
        self._batch_job = job if history.batch else None
        self._is_in_job = job is not None
        self._limits = _limits(recipe)

    def record(self, event: Event) -> policy.Action | None:
        if isinstance(event, events.Crashed):
            if policy.is_part_of_known_crash(self.standing, event):
                event = replace(event, traceback="")
            self.crashes.append(event)
        self.journal.append(event)
        if isinstance(event, events.NodeLost):
            self.has_lost_first_node |= event.node == 0 and not event.for_good
        self.standing, action = policy.decide(self.standing, event, self._limits)
        return action

    def would_give_up(self, failure: events.Failed) -> bool:
        """Whether the policy would answer this failure by failing the run. Nothing is recorded."""
        _, action = policy.decide(self.standing, failure, self._limits)
        return isinstance(action, policy.Finish) and action.state == "failed"

    def unrecorded_crashes(self) -> list[events.Crashed]:
        return read_crash_reports(
            self._rundir, self._job_epoch, {crash.report for crash in self.crashes}
        )

    def record_crashes(self) -> policy.Action | None:
        """Copies the new crash reports into the journal. Returns a Finish if one is a repeat."""
        actions = [self.record(crash) for crash in self.unrecorded_crashes()]
        return actions[-1] if actions else None

    def explain(self, loss: events.NodeLost) -> events.NodeLost:
        """The loss, with the crash of the node's agent as its reason if there was one."""
        for crash in self.crashes:
            if (crash.process, crash.node) == ("agent", loss.node):
                return replace(loss, host=crash.host, reason=f"its agent died of {crash.signature}")
        return loss

    def finish_or_requeue(self, action: policy.Action | None) -> None:
        """Carry out a Requeue or a Finish. The workers must be gone."""
        ending = self.record_crashes()
        suspect = action.suspect if isinstance(action, policy.Requeue | policy.Finish) else None
        if isinstance(ending, policy.Finish) and (suspect or isinstance(action, policy.Requeue)):
            action, suspect = ending, ending.suspect
        excluded = self._exclusion_with(suspect) if suspect else None
        if suspect and excluded:
            action = self.record(events.NodeExcluded(host=suspect))
        if isinstance(action, policy.Requeue):
            action = self._requeue(excluded)
        if isinstance(action, policy.Finish):
            self.record(finished := events.Finished(state=action.state, error=action.error))
            self._announce(finished)

    def _announce(self, event: events.Finished | events.Requeued) -> None:
        if not self.journal.flush() and not wait_for_filesystem(self._rundir):
            self.journal.flush()
        finish.announce(self._rundir, event, stay=self._is_in_job)

    def _exclusion_with(self, host: str) -> list[str] | None:
        """The nodes to keep the next job off, if this host can be one of them."""
        if self._batch_job:
            bad = [*RunState.read(self._rundir).bad_hosts, host]
            with contextlib.suppress(SlurmError):
                nodes = retry_while_unreachable(
                    partial(plan_exclusion, self._batch_job, self._rundir, bad)
                )
                return nodes if host in nodes else None
        return None

    def _requeue(self, excluded: list[str] | None) -> policy.Action | None:
        if request := pending_request(self._rundir, self._launch_epoch):
            return self.record(request)
        # Outside a batch job, the process that started the agents starts them again.
        outcome = self._come_back(self._batch_job) if self._batch_job else events.Requeued()
        requeued = outcome if isinstance(outcome, events.Requeued) else None
        if isinstance(outcome, events.JobQueued):
            self.record(requeued := events.Requeued())
        action = self.record(outcome)
        if self._batch_job and not action and (bad := RunState.read(self._rundir).bad_hosts):
            job_id = outcome.job_id if isinstance(outcome, events.JobQueued) else self._batch_job.id
            with contextlib.suppress(SlurmError):
                set_excluded_nodes(
                    job_id, excluded or plan_exclusion(self._batch_job, self._rundir, bad)
                )
        if requeued:
            self._announce(requeued)
        return action

    def _come_back(self, job: SlurmJob) -> Event:
        def attempt() -> Event:
            self.journal.require_current()
            return job.requeue_or_resubmit(
                self._rundir, has_lost_first_node=self.has_lost_first_node
            )

        try:
            return retry_while_unreachable(attempt)
        except SlurmError as error:
            return events.Aborted(
                error=f"Job {job.id} could neither be requeued nor submit a successor: "
                f"{error}\nStart the run again to resume it."
            )


def _limits(recipe: Recipe) -> policy.Limits:
    recovery, cluster = recipe.recovery, recipe.cluster
    return policy.Limits(
        recovery.max_restarts,
        recovery.max_requeues,
        cluster.spare_nodes,
        cluster.min_nodes,
        recovery.skip_non_finite,
        recipe.has_snapshots,
        recipe.min_live_replicas,
        max_interruptions=recovery.max_interruptions if recipe.run.runs_user_code else None,
    )


def standing_of(history: RunState, recipe: Recipe) -> policy.PolicyState:
    standing, limits = policy.PolicyState(), _limits(recipe)
    for _, event in history.record.entries:
        standing, _ = policy.decide(standing, event, limits)
    return standing


def pending_request(rundir: RunDir, launch_epoch: int) -> Event | None:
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
    """End or requeue the job, unless it has its ending or someone else takes it on meanwhile.

    A caller that `can_restart` the agents in this job gets True if it is to do that instead.
    """
    seen = RunState.read(rundir)

    def ask_slurm() -> Event | None:
        is_open = cause is None and RunState.read(rundir).record.epoch == seen.record.epoch
        if not (job and is_open and seen.job_epoch == job_epoch):
            return None
        return job.ending(job.info(), has_lost_first_node=seen.has_lost_first_node or 0 in absent)

    with contextlib.suppress(DeposedError, SlurmError):
        ending = retry_while_unreachable(ask_slurm)
        rebooted = _rebooted_nodes(job, seen) if job and not (cause or ending) else {}
        history = RunState.read(rundir)
        if history.job_epoch != job_epoch or history.record.epoch != seen.record.epoch:
            return False
        authority = JournalOwner(rundir, history, recipe, job)
        action = authority.record(ending) if ending else None
        if cause:
            action = authority.record(cause)
        elif rebooted:
            action = _record_reboot(authority, rundir, history, rebooted)
        elif ending is None or isinstance(ending, events.Interrupted):
            stays = (
                can_restart and authority.standing.phase == "training" and not history.lost_nodes
            )
            action = record_controller_loss(
                authority, rundir, history, absent, needs_new_job=not stays
            )
        if isinstance(action, policy.Restart):
            authority.record(events.Restarted(rung=action.rung))
            return True
        authority.finish_or_requeue(action)
    return False


def _rebooted_nodes(job: SlurmJob, history: RunState) -> dict[int, str]:
    """When a node comes back without its agent, srun ends the agents on all the others."""
    if history.owner and history.job_epoch is not None:
        with contextlib.suppress(SlurmError):  # the job must get its ending all the same
            return job.rebooted_nodes(history.owner.time)
    return {}


def _record_reboot(
    authority: JournalOwner, rundir: RunDir, history: RunState, rebooted: dict[int, str]
) -> policy.Action | None:
    authority.record_crashes()
    for node in sorted(rebooted.keys() - authority.standing.node_pool.lost):
        authority.record(events.NodeLost(node=node, host=rebooted[node], reason="it rebooted"))
    node, host = min(rebooted.items())
    detail = f"Node {host} rebooted, and srun then ended the agents on all nodes."
    lost = events.Failed(
        cause="node_lost", step=0, detail=detail, host=host, node=node, needs_new_job=True
    )
    return authority.record(_at_last_progress(lost, rundir, history))


def _at_last_progress(failure: events.Failed, rundir: RunDir, history: RunState) -> events.Failed:
    progress = rundir.read_progress()
    return replace(
        failure,
        step=progress.step,
        training_seconds=progress.training_seconds,
        unnoticed=max(clock.now() - max(progress.time, history.last_time), 0),
    )


def record_controller_loss(
    authority: JournalOwner,
    rundir: RunDir,
    history: RunState,
    absent: Set[int],
    *,
    needs_new_job: bool,
) -> policy.Action | None:
    authority.record_crashes()
    for node in sorted(absent - authority.standing.node_pool.lost):
        name = history.node_names.get(node, f"node number {node}")
        loss = events.NodeLost(node=node, host=name, reason="it gave no answer")
        authority.record(authority.explain(loss))
    host = history.controller.host if history.controller else None
    if crash := _crash_behind_loss(authority, history):
        host, detail = crash.host, f"The {crash.process} on {crash.host} died of {crash.signature}."
    elif host:
        detail = f"The controller on {host} was lost.{tail(rundir.controller_log)}"
        if not history.has_restarted_in_job:  # so it is the first, which dies with agent 0
            detail += tail(rundir.agent_log(0))
    else:
        logs = tail(rundir.agent_log(0)) + tail(rundir.controller_log)
        detail = f"The controller did not start.{logs}"
    lost = events.Failed(
        cause="controller_lost", step=0, detail=detail, host=host, needs_new_job=needs_new_job
    )
    return authority.record(_at_last_progress(lost, rundir, history))


def _crash_behind_loss(authority: JournalOwner, history: RunState) -> events.Crashed | None:
    """That of the controller itself, or of the agent that it died with."""
    last = history.controller
    for crash in authority.crashes[history.answered_crashes :]:
        is_on_head = crash.host == last.host if last else crash.node == 0
        if crash.process == "controller" or (crash.process == "agent" and is_on_head):
            return crash
    return None
