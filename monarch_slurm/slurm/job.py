"""The Slurm job that this process runs in: why it is ending, and how to requeue it.

Where a site forbids requeueing, the job submits a *successor*: its own batch script again, with the
same resources. Either way, the next job is kept off the nodes that have failed this one.
"""

import json
import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from monarch_slurm.errors import SlurmError
from monarch_slurm.rundir import RunDir, events, make_private
from monarch_slurm.rundir.events import Event
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.commands import JobInfo, QueueSnapshot, grace_seconds
from monarch_slurm.slurm.sbatch import filename_pattern

logger = logging.getLogger(__name__)

SCRIPT_ARGUMENTS = "MONARCH_SLURM_SCRIPT_ARGUMENTS"
"""This variable passes the batch script's arguments to whoever submits a successor."""

IS_SUCCESSOR = "MONARCH_SLURM_IS_SUCCESSOR"
"""Holds the run directory, so that a successor resumes even if its id was never recorded."""

JOB_RUN_DIR = "MONARCH_SLURM_RUN_OF_JOB"
"""Holds the run directory in a successor of the user's script, and in a job from `resume`."""

# These may have been given on sbatch's command line, and so be missing from the script.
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
    "Network": "network",
}
# sbatch sets the variables for GPUs only on request. The matching fields of scontrol, such as
# CpusPerTres, also show a partition's defaults, which may contradict the script's own options.
_CARRIED_VARIABLES = {
    "SLURM_GPUS": "gpus",
    "SLURM_GPUS_PER_NODE": "gpus-per-node",
    "SLURM_GPUS_PER_TASK": "gpus-per-task",
    "SLURM_CPUS_PER_GPU": "cpus-per-gpu",
    "SLURM_THREADS_PER_CORE": "threads-per-core",
    "SLURM_MEM_PER_GPU": "mem-per-gpu",
    "SLURM_MEM_PER_NODE": "mem",
    "SLURM_MEM_PER_CPU": "mem-per-cpu",
}


@dataclass(frozen=True)
class SlurmJob:
    """A job, as the processes inside it see it."""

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
            try:  # Slurm prints no end for the grace time of a job without a time limit
                if grace := grace_seconds(self.id):
                    left = max(info.preempt_time + grace - int(time.time()), 0)
                    return replace(info, seconds_left=left)
            except SlurmError as error:  # the caller must still learn of the preemption
                logger.warning("Cannot find out the job's grace time: %s", error)
        return info

    def is_reachable(self) -> bool:
        """Whether this node can query slurmctld, and so is on its side of any network partition."""
        try:
            self.info()
        except SlurmError:
            return False
        return True

    def rebooted_nodes(self, since: float) -> dict[int, str]:
        """Returns the nodes that have booted after both the job's start and `since`, by number."""
        since = max(since, self.info().start_time or 0)
        nodes = os.environ["SLURM_JOB_NODELIST"]
        in_unix_time = os.environ | {"SLURM_TIME_FORMAT": "%s"}
        shown = commands.call(["scontrol", "-o", "show", "node", nodes], env=in_unix_time)
        booted = dict(re.findall(r"^NodeName=(\S+) .*\bBootTime=(\d+)\b", shown, re.M))
        names = enumerate(commands.node_names(nodes))
        return {node: name for node, name in names if int(booted.get(name, 0)) > since}

    def ending(self, info: JobInfo, *, has_lost_first_node: bool) -> Event | None:
        """Returns why Slurm is ending the job, or None if it is not. Its signals do not say why."""
        if info.restarts > self.restart_count:
            return events.Interrupted(cause="requeued_by_slurm")
        is_grace_over = info.state == "PREEMPTED" or info.preempted_without_grace
        if info.preempted and (info.running or is_grace_over):
            return events.Interrupted(cause="preemption")
        if info.running:
            return None
        if info.reason == "TimeLimit":
            return events.Interrupted(cause="time_limit")
        if info.script_failed and has_lost_first_node:  # Slurm cleaned up after a reboot
            return events.Interrupted(cause="signal")
        if info.script_failed:
            return events.Aborted(error=f"The batch script of job {self.id} was killed, or failed.")
        return events.CancelRequested()

    def requeue_or_resubmit(self, rundir: RunDir, *, has_lost_first_node: bool) -> Event:
        """Returns Requeued, or JobQueued for a successor, or else the event that prevents both."""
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


def submit_successor(job_id: str, nodes: int, rundir: RunDir) -> str:
    """Submits the job's script again, to start after the job has ended, and returns the new id."""
    options = [*carried_options(job_id, nodes, rundir), f"--dependency=afterany:{job_id}"]
    script = save_batch_script(job_id, rundir, f"{job_id}_successor.sh")
    arguments = json.loads(os.environ.get(SCRIPT_ARGUMENTS, "[]"))
    return commands.sbatch(options, [str(script), *arguments], {IS_SUCCESSOR: str(rundir)})


def carried_options(job_id: str, nodes: int, rundir: RunDir) -> list[str]:
    """Returns the sbatch options that ask for the resources of the surrounding job."""
    fields = commands.show_job(job_id)
    options = {option: fields.get(name) for name, option in _CARRIED_FIELDS.items()}
    options |= {option: os.environ.get(name) for name, option in _CARRIED_VARIABLES.items()}
    if not options["gpus-per-node"]:
        options["gres"] = re.sub("gres[:/]", "", fields.get("TresPerNode", ""))
    if options["gpus-per-task"]:  # this needs a task count; `check_allocation` allows only 1
        options["ntasks-per-node"] = "1"
    if options["cpus-per-gpu"] or ("CpusPerTres" in fields and options["cpus-per-task"] == "1"):
        options["cpus-per-task"] = None  # from Slurm 23.11 on, sbatch refuses the two together
    if options["mem-per-gpu"]:
        options["mem"] = options["mem-per-cpu"] = None
    options["nodes"] = str(nodes)  # Slurm's own count leaves out those that were lost
    if os.environ.get(JOB_RUN_DIR) == str(rundir):  # a sweep's script needs its array index
        options["array"] = job_id.partition("_")[2]
    options["output"] = filename_pattern(rundir.logs, "job-%j.log")
    words = [f"--{option}={value}" for option, value in options.items() if value]
    words += _exclusive_option(fields)
    words += ["--no-requeue"] if fields.get("Requeue") == "0" else []
    return [*words, "--no-kill"]


def _exclusive_option(fields: Mapping[str, str]) -> list[str]:
    """Returns the job's --exclusive option. From Slurm 26.05, OverSubscribe=NO doesn't imply it."""
    before_26_05 = "NODE" if fields.get("OverSubscribe") == "NO" else fields.get("OverSubscribe")
    kind = fields.get("Exclusive", before_26_05)
    if kind in ("USER", "MCS", "TOPO"):
        return [f"--exclusive={kind.lower()}"]
    return ["--exclusive"] if kind == "NODE" else []


def save_batch_script(job_id: str, rundir: RunDir, name: str) -> Path:
    """Copies the job's batch script from Slurm into the run directory."""
    rundir.create_slurm_folder()
    path = rundir.slurm / name
    commands.call(["scontrol", "write", "batch_script", job_id, str(path)])
    make_private(path)
    return path


def script_arguments() -> list[str] | None:
    """Returns the arguments of the parent batch script, or None if that script has called exec."""
    for parent in psutil.Process().parents():
        words = parent.cmdline()
        for position, word in enumerate(words[:3]):
            if word.endswith("/slurm_script"):
                return words[position + 1 :]
    return None


def choose_excluded(
    bad: Sequence[str], already: Sequence[str], partition: Sequence[str], needed: int
) -> list[str]:
    """Adds the newest `bad` nodes to the user's exclusions: at most half the surplus, or one."""
    theirs = [node for node in already if node not in bad]
    usable = set(partition) - set(theirs)
    ours = [node for node in dict.fromkeys(reversed(bad)) if node in usable]
    spare = len(usable) - needed
    return [*theirs, *ours[: max(spare // 2, 1)]] if spare > 0 else theirs


def plan_exclusion(job: SlurmJob, rundir: RunDir, bad: Sequence[str]) -> list[str]:
    """Returns the job's new ExcNodeList, with as many `bad` hosts as the job can do without.

    Slurm accepts a list that leaves too few nodes, and the job would then be pending for ever.
    """
    fields = commands.show_job(job.id)
    already, required = (
        commands.node_names(fields[name]) if name in fields else []
        for name in ("ExcNodeList", "ReqNodeList")
    )
    listing = ["sinfo", "-h", "-N", "-o", "%N", f"--partition={fields['Partition']}"]
    optional = [node for node in bad if node not in required]
    chosen = choose_excluded(optional, already, commands.call(listing).split(), job.nodes)
    options = carried_options(job.id, job.nodes, rundir)
    while chosen and chosen[-1] in bad and not _could_start(options, chosen):
        chosen.pop()
    return chosen


def _could_start(options: Sequence[str], excluded: Sequence[str]) -> bool:
    """Asks `sbatch --test-only`, which knows of constraints, reservations and down nodes."""
    trial = ["sbatch", "--test-only", *options, f"--exclude={','.join(excluded)}", "--wrap=true"]
    try:
        commands.call(trial, env=commands.environment_without_job())
    except SlurmError as error:  # any other refusal, as by a site's filter, is not about nodes
        return "node configuration is not available" not in str(error)
    return True


def set_excluded_nodes(job_id: str, nodes: Sequence[str]) -> None:
    """Sets a pending job's ExcNodeList. It does not hold the job, as we might die holding it."""
    commands.call(["scontrol", "update", f"JobId={job_id}", f"ExcNodeList={','.join(nodes)}"])
