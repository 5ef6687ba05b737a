"""Answers the loss of a controller: for its successor, or to end a job that will have none."""

import contextlib
from collections.abc import Set
from dataclasses import replace

from monarch_slurm import clock, events, policy
from monarch_slurm.controller.authority import JournalOwner
from monarch_slurm.errors import SlurmError
from monarch_slurm.events import Event
from monarch_slurm.journal import DeposedError
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.report.history import RunState
from monarch_slurm.report.logs import tail
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.commands import retry_while_unreachable
from monarch_slurm.slurm.job import SlurmJob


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
