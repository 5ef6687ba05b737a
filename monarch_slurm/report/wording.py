"""Events and statuses as text for people."""

import textwrap
import time

from monarch_slurm import events
from monarch_slurm.events import Event
from monarch_slurm.report.history import Recovery
from monarch_slurm.report.status import Status, Straggler

_LISTED = 5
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
    return text and f"{time.strftime('%m-%d %H:%M:%S', time.localtime(event.time))}  {text}"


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
        case events.Interrupted():
            return f"The job is ending ({event.cause.replace('_', ' ')})."
        case events.StopRequested():
            return "Saving, then stopping."
        case events.Restarted():
            return _RUNGS[event.rung]
        case events.Paused():
            moves = [f"Replica {number} joins." for number in event.joining]
            return " ".join(moves + [f"Replica {number} leaves." for number in event.leaving])
        case events.ReplicaNotStarted():
            return f"Replica {event.replica} did not start, and will be tried again: {event.reason}"
        case events.StragglerFound():
            return f"A straggler: {_straggler(event)}."
        case events.NodeLost():
            return f"Lost node {event.node} ({event.host}): {event.reason}."
        case events.NodeReturned():
            return f"Node {event.node} ({event.host}) is back."
        case events.BatchSkipped():
            return f"Skipping the batch of step {event.step}."
        case events.SnapshotsOff():
            return f"No memory snapshots, so recoveries go back to a checkpoint: {event.reason}."
        case events.SnapshotsFailing():
            return f"Snapshots, or their copies to other nodes, keep failing: {event.reason}"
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


def status_table(status: Status) -> str:
    hosts = list(dict.fromkeys(worker.host for worker in status.workers))
    state = str(status.state)
    if status.silent_seconds is not None:
        state += f" for {status.silent_seconds:.0f} s"
    rows = {
        "state": state,
        "step": status.steps and f"{status.step} of {status.steps}",
        "loss": status.loss is not None and f"{status.loss:.4f}",
        "validation loss": status.validation_loss is not None and f"{status.validation_loss:.4f}",
        "goodput": status.steps and f"{status.goodput:.0%}",
        "seconds": ", ".join(
            f"{name} {spent:.0f}" for name, spent in vars(status.seconds).items() if spent >= 0.5
        ),
        "job": status.job_id,
        "controller": status.controller
        and f"pid {status.controller.pid} on {status.controller.host}",
        "workers": hosts and f"{status.world_size} on {', '.join(_last_few(hosts))}",
        "lost nodes": ", ".join(_last_few(status.lost_nodes)),
        "stragglers": "\n".join(_last_few([*map(_straggler, status.stragglers)])),
        "requeues": str(status.requeues),
        "recoveries": "\n".join(_last_few([_recovery(item) for item in status.recoveries])),
        "checkpoints": ", ".join(_last_few([f"step {saved.step}" for saved in status.checkpoints])),
        "error": status.error,
    }
    width = max(map(len, rows)) + 2
    return "\n".join(
        name.ljust(width) + textwrap.indent(str(value), " " * width).lstrip()
        for name, value in rows.items()
        if value
    )


def _last_few(items: list[str]) -> list[str]:
    return [f"({len(items) - _LISTED} more)", *items[-_LISTED:]] if len(items) > _LISTED else items


def _straggler(slow: Straggler | events.StragglerFound) -> str:
    part = "data loading" if slow.part == "data" else f"the {slow.part} pass"
    who = f"rank {slow.rank} on {slow.host}"
    return f"{who} took {slow.ratio:.1f} times the usual time by step {slow.step}, mostly in {part}"


def _recovery(recovery: Recovery) -> str:
    text = f"{recovery.action} after {recovery.cause.replace('_', ' ')}"
    text += f", rank {recovery.rank}" if recovery.rank is not None else ""
    text += f", {recovery.host}" if recovery.host else ""
    if recovery.seconds is not None:
        text += f": {recovery.seconds:.1f} s, {recovery.steps_lost} step(s) lost"
    return text
