"""The Slurm job that this process runs in: why it is ending, and how to get another."""

import json
import os
import re
from dataclasses import dataclass

import psutil

from monarch_slurm import events
from monarch_slurm.errors import SlurmError
from monarch_slurm.events import Event
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.commands import JobInfo
from monarch_slurm.slurm.script import filename_pattern

SCRIPT_ARGUMENTS = "MONARCH_SLURM_SCRIPT_ARGUMENTS"
"""The variable in which the batch script's arguments reach whoever submits a successor."""

IS_SUCCESSOR = "MONARCH_SLURM_IS_SUCCESSOR"
"""Keeps a successor from starting anew if sbatch's answer, and so its id, was lost."""

# What may have been given on sbatch's command line, and so is missing from the script.
_CARRIED_FIELDS = {
    "JobName": "job-name",
    "Partition": "partition",
    "Account": "account",
    "QOS": "qos",
    "TimeLimit": "time",
    "CPUs/Task": "cpus-per-task",
    "Features": "constraint",
    "Reservation": "reservation",
    "ExcNodeList": "exclude",
    "WorkDir": "chdir",
}
_CARRIED_VARIABLES = {
    "SLURM_GPUS_PER_NODE": "gpus-per-node",
    "SLURM_MEM_PER_NODE": "mem",
    "SLURM_MEM_PER_CPU": "mem-per-cpu",
}


@dataclass(frozen=True)
class Job:
    id: str
    cluster: str | None
    restart_count: int
    nodes: int

    @classmethod
    def surrounding(cls) -> "Job | None":
        if "SLURM_JOB_ID" not in os.environ:
            return None
        return cls(
            id=os.environ["SLURM_JOB_ID"],
            cluster=os.environ.get("SLURM_CLUSTER_NAME"),
            restart_count=int(os.environ.get("SLURM_RESTART_COUNT", 0)),
            nodes=int(os.environ.get("SLURM_JOB_NUM_NODES", 1)),
        )

    def info(self) -> JobInfo:
        info = commands.query(self.id)
        if info is None:
            raise SlurmError(f"Slurm does not know job {self.id}")
        return info

    def is_reachable(self) -> bool:
        """Whether this node is on slurmctld's side of any cut in the network."""
        try:
            self.info()
        except SlurmError:
            return False
        return True

    def ending(self, info: JobInfo) -> Event | None:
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
        if info.script_failed:
            return events.Aborted(error=f"The batch script of job {self.id} was killed, or failed.")
        return events.CancelRequested()

    def come_back(self, rundir: RunDir) -> Event:
        """Requeued if this job runs again, JobQueued if a successor does, or else why neither."""
        commands.requeue(self.id)
        info = self.info()
        if info.restarts > self.restart_count:
            return events.Requeued()
        ending = self.ending(info)
        if ending and not isinstance(ending, events.Interrupted):
            return ending
        return events.JobQueued(job_id=self._submit_successor(rundir), cluster=self.cluster)

    def _submit_successor(self, rundir: RunDir) -> str:
        fields = commands.describe(self.id)
        options = {option: fields.get(name) for name, option in _CARRIED_FIELDS.items()}
        options |= {option: os.environ.get(name) for name, option in _CARRIED_VARIABLES.items()}
        if not options["gpus-per-node"]:
            options["gres"] = re.sub("gres[:/]", "", fields.get("TresPerNode", ""))
        options["nodes"] = str(self.nodes)  # Slurm's own count leaves out those that were lost
        options["dependency"] = f"afterany:{self.id}"
        options["output"] = filename_pattern(rundir.logs, "job-%j.log")
        arguments = [f"--{option}={value}" for option, value in options.items() if value]
        arguments += ["--exclusive"] if fields.get("OverSubscribe") == "NO" else []
        arguments += ["--no-requeue"] if fields.get("Requeue") == "0" else []
        arguments += ["--no-kill"]
        script = rundir.slurm / f"{self.id}_successor.sh"
        rundir.slurm.mkdir(exist_ok=True)
        commands.call(["scontrol", "write", "batch_script", self.id, str(script)])
        script_arguments = json.loads(os.environ.get(SCRIPT_ARGUMENTS, "[]"))
        output = commands.call(
            ["sbatch", "--parsable", *arguments, str(script), *script_arguments],
            env=commands.outside_any_job() | {IS_SUCCESSOR: "1"},
        )
        return output.strip().splitlines()[-1].partition(";")[0]


def script_arguments() -> list[str]:
    """Those of the batch script above this process, unless it has replaced itself with `exec`."""
    for parent in psutil.Process().parents():
        words = parent.cmdline()
        for position, word in enumerate(words[:3]):
            if word.endswith("/slurm_script"):
                return words[position + 1 :]
    return []
