"""Events, times and recoveries as text for people."""

import time

from monarch_slurm import events
from monarch_slurm.events import Event
from monarch_slurm.report.history import Crash, Recovery
from monarch_slurm.report.status import Straggler

_HOSTS_NAMED = 3
_RUNGS = {
    "replica": "The healthy replicas train on.",
    "regroup": None,
    "restart": "Restarting the workers.",
    "spare": "A spare node takes over.",
    "shrink": "Going on with fewer nodes.",
    "grow": "Going on with more nodes.",
    "takeover": "A new controller takes over.",
}


def narrate(event: Event) -> str | None:
    """A line for the run's story, with the time of day. None for an event not worth one."""
    text = _describe(event)
    return text and f"{moment(event.time)}  {text}"


def moment(unix_time: float) -> str:
    return time.strftime("%m-%d %H:%M:%S", time.localtime(unix_time))


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def progress_bar(step: int, steps: int, width: int) -> str:
    return f"[{'#' * (width * min(step, steps) // steps):-<{max(width, 0)}}]"


def _describe(event: Event) -> str | None:
    match event:
        case events.JobQueued():
            return f"Queued as job {event.job_id}."
        case events.JobStarted():
            where = f"in job {event.job_id}" if event.job_id else f"on {event.host}"
            return f"Starting {event.nodes} node(s) {where}."
        case events.GenerationStarted(guest="program"):
            return f"The program runs on {event.hosts[0]}."
        case events.GenerationStarted(guest="script"):
            return f"The script runs on {event.replicate} worker(s)."
        case events.LoopStarted():
            return f"Its loop of {event.steps} steps goes from {_source(event)}."
        case events.GenerationStarted():
            kind = "CPU" if event.device == "cpu" else "GPU"
            mesh = f"replicate {event.replicate} x shard {event.shard}"
            mesh += f" x tensor {event.tensor}" if event.tensor > 1 else ""
            count = sum(map(len, event.pids))
            return f"{count} {kind} worker(s), {mesh}, train from {_source(event)}."
        case events.CheckpointCommitted():
            return f"Saved step {event.step} in {event.seconds:.1f} s."
        case events.CheckpointFailed():
            return f"Could not save step {event.step}: {event.reason}"
        case events.CheckpointSkipped():
            return f"Skipped {event.path}: {event.reason}."
        case events.Failed():
            return f"Failure{f' after step {event.step}' * bool(event.step)}: {event.detail}"
        case events.Crashed() if event.traceback:
            return event.detail
        case events.Interrupted():
            return f"The job is ending ({event.cause.replace('_', ' ')})."
        case events.StopRequested():
            return "Stopping."
        case events.Restarted():
            return _RUNGS[event.rung]
        case events.Paused():
            moves = [f"Replica {number} joins." for number in event.joining]
            return " ".join(moves + [f"Replica {number} leaves." for number in event.leaving])
        case events.ReplicaNotStarted():
            return f"Replica {event.replica} did not start, and will be tried again: {event.reason}"
        case events.StragglerFound():
            return f"A straggler: {describe_straggler(event)}."
        case events.NodeAiling():
            return f"Node {event.node} ({event.host}) is ailing: {event.reason.rstrip('.')}."
        case events.PhaseBegan():
            return f"A new phase from step {event.step}: {event.changes}"
        case events.Rewound():
            return f"Went back to step {event.step}. The later checkpoints are abandoned."
        case events.NodeLost():
            return f"Lost node {event.node} ({event.host}): {event.reason}."
        case events.Aborted(host=str()):
            return f"Failure: {event.error}"
        case events.NodeExcluded():
            return f"The failure may lie with {event.host}, so the next job leaves it out."
        case events.NodeReturned():
            return f"Node {event.node} ({event.host}) is back."
        case events.BatchSkipped():
            return f"Skipping the batch of step {event.step}."
        case events.SnapshotsOff():
            return f"No memory snapshots, so recoveries go back to a checkpoint: {event.reason}."
        case events.SnapshotsFailing():
            return f"Snapshots, or their copies to other nodes, keep failing: {event.reason}"
        case events.TensorBoardFailing():
            return f"Training goes on, but TensorBoard's files cannot be written: {event.reason}"
        case events.FaultInjected():
            return f"Injecting a fault after step {event.step}: {event.fault}."
        case events.Requeued():
            return "Requeued."
        case events.Finished():
            return f"Run {event.state}." + (f" {event.error}" if event.error else "")
    return None


def _source(event: events.GenerationStarted | events.LoopStarted) -> str:
    if isinstance(event, events.GenerationStarted) and event.source != "disk":
        return f"step {event.step}" + " (in memory)" * (event.source == "memory")
    return f"step {event.step} ({event.checkpoint})" if event.checkpoint else "the start"


def describe_straggler(slow: Straggler | events.StragglerFound) -> str:
    part = "data loading" if slow.part == "data" else f"the {slow.part} pass"
    who = f"rank {slow.rank} on {slow.host}"
    return f"{who} took {slow.ratio:.1f} times the usual time by step {slow.step}, mostly in {part}"


def describe_crash(crash: Crash) -> str:
    """One line, which the traceback may follow."""
    where = ", ".join(crash.hosts[:_HOSTS_NAMED])
    if (more := len(crash.hosts) - _HOSTS_NAMED) > 0:
        where += f" and {more} more"
    return f"the {crash.process} on {where}, at {moment(crash.time)}: {crash.signature}"


def describe_recovery(recovery: Recovery) -> str:
    text = f"{recovery.action} after {recovery.cause.replace('_', ' ')}"
    text += f", rank {recovery.rank}" if recovery.rank is not None else ""
    text += f", {recovery.host}" if recovery.host else ""
    if recovery.seconds is not None:
        text += f": {recovery.seconds:.1f} s, {describe_steps_lost(recovery)} step(s) lost"
    return text


def describe_steps_lost(recovery: Recovery) -> str:
    if recovery.steps_lost is None:
        return ""
    return f"{recovery.steps_lost:,}" + " or more" * recovery.may_have_lost_more
