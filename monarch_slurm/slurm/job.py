"""The Slurm job that this process runs in: why it is ending, and how to get another."""

import contextlib
import os
import re
import time
from dataclasses import dataclass, replace

from monarch_slurm import events
from monarch_slurm.errors import SlurmError
from monarch_slurm.events import Event
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.commands import JobInfo
from monarch_slurm.slurm.grace import grace_seconds
from monarch_slurm.slurm.queue import QueueSnapshot
from monarch_slurm.slurm.successor import submit_successor


@dataclass(frozen=True)
class SlurmJob:
    id: str
    cluster: str | None
    restart_count: int
    nodes: int

    @classmethod
    def from_environment(cls) -> "SlurmJob | None":
        if "SLURM_JOB_ID" not in os.environ:
            return None
        array, index = map(os.environ.get, ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"))
        return cls(
            # One member of an array has the array's own id, by which Slurm would act on them all.
            id=f"{array}_{index}" if array and index else os.environ["SLURM_JOB_ID"],
            cluster=os.environ.get("SLURM_CLUSTER_NAME"),
            restart_count=int(os.environ.get("SLURM_RESTART_COUNT", 0)),
            nodes=int(os.environ.get("SLURM_JOB_NUM_NODES", 1)),
        )

    def info(self) -> JobInfo:
        info = QueueSnapshot([self.id]).info(self.id)
        if info is None:
            raise SlurmError(f"Slurm does not know job {self.id}")
        if info.running and info.preempt_time and info.seconds_left is None:
            with contextlib.suppress(SlurmError):  # the caller must still learn of the preemption
                if grace := grace_seconds(self.id):
                    left = max(info.preempt_time + grace - int(time.time()), 0)
                    return replace(info, seconds_left=left)
        return info

    def is_reachable(self) -> bool:
        """Whether this node is on slurmctld's side of any cut in the network."""
        try:
            self.info()
        except SlurmError:
            return False
        return True

    def rebooted_nodes(self, since: float) -> dict[int, str]:
        """The nodes that have booted after both the job's start and `since`, by their numbers."""
        since = max(since, self.info().start_time or 0)
        nodes = os.environ["SLURM_JOB_NODELIST"]
        in_unix_time = os.environ | {"SLURM_TIME_FORMAT": "%s"}
        shown = commands.call(["scontrol", "-o", "show", "node", nodes], env=in_unix_time)
        booted = dict(re.findall(r"^NodeName=(\S+) .*\bBootTime=(\d+)\b", shown, re.M))
        names = enumerate(commands.node_names(nodes))
        return {node: name for node, name in names if int(booted.get(name, 0)) > since}

    def ending(self, info: JobInfo, *, has_lost_first_node: bool) -> Event | None:
        """What Slurm is doing to the job, if anything. The signals are the same in every case."""
        if info.restarts > self.restart_count:
            return events.Interrupted(cause="requeued_by_slurm")
        is_grace_over = info.state == "PREEMPTED" or info.preempted_without_grace
        if info.preempted and (info.running or is_grace_over):
            return events.Interrupted(cause="preemption")
        if info.running:
            return None
        if info.reason == "TimeLimit":
            return events.Interrupted(cause="time_limit")
        if info.script_failed and has_lost_first_node:  # it has returned, and Slurm cleaned it up
            return events.Interrupted(cause="signal")
        if info.script_failed:
            return events.Aborted(error=f"The batch script of job {self.id} was killed, or failed.")
        return events.CancelRequested()

    def requeue_or_resubmit(self, rundir: RunDir, *, has_lost_first_node: bool) -> Event:
        """Requeued if this job runs again, JobQueued if a successor does, or else why neither."""
        commands.requeue(self.id)
        info = self.info()
        if info.restarts > self.restart_count:
            return events.Requeued()
        ending = self.ending(info, has_lost_first_node=has_lost_first_node)
        if ending and not isinstance(ending, events.Interrupted):
            return ending
        return events.JobQueued(
            job_id=submit_successor(self.id, self.nodes, rundir), cluster=self.cluster
        )
