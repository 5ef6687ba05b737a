"""The length of a preempted job's grace time. Slurm prints no end for it without a time limit."""

import re

from monarch_slurm.slurm import commands


def grace_seconds(job_id: str) -> int | None:
    """The GraceTime of the job's QOS or of its partition, whichever the cluster preempts by."""
    job = commands.show_job(job_id)
    config = commands.call(["scontrol", "show", "config"])
    if "QOS" in job and re.search(r"^PreemptType\s*=\s*preempt/qos", config, re.M):
        shown = commands.call(["sacctmgr", "-nP", "show", "qos", job["QOS"], "format=GraceTime"])
        match = re.fullmatch(r"(\d+):(\d+):(\d+)", shown.strip())
        return 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3]) if match else None
    shown = commands.call(["scontrol", "show", "partition", job["Partition"]])
    match = re.search(r"\bGraceTime=(\d+)", shown)
    return int(match[1]) if match else None
