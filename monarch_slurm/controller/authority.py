"""Whoever holds the journal: records events, asks the policy, and ends or requeues the run.

That is the controller while it lives. A survivor takes its place only to end the job properly.
"""

import contextlib
from dataclasses import replace
from functools import partial

from monarch_slurm import events, policy
from monarch_slurm.errors import SlurmError
from monarch_slurm.events import Event
from monarch_slurm.journal import Journal
from monarch_slurm.outage import wait_for_filesystem
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.report import aftermath
from monarch_slurm.report.crashes import read_crash_reports
from monarch_slurm.report.history import RunState
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.commands import retry_while_unreachable
from monarch_slurm.slurm.exclusion import plan_exclusion, set_excluded_nodes
from monarch_slurm.slurm.job import SlurmJob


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
        aftermath.announce(self._rundir, event, stay=self._is_in_job)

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
