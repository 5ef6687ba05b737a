"""Submits the surrounding job's batch script anew, with the resources that the job has."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path

import psutil

from monarch_slurm.rundir import RunDir, make_private
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.script import filename_pattern

SCRIPT_ARGUMENTS = "MONARCH_SLURM_SCRIPT_ARGUMENTS"
"""The variable in which the batch script's arguments reach whoever submits a successor."""

IS_SUCCESSOR = "MONARCH_SLURM_IS_SUCCESSOR"
"""Keeps a successor from starting anew if sbatch's answer, and so its id, was lost.

It holds the run directory, or `1` in a job that 0.2.0 queued.
"""

JOB_RUN_DIR = "MONARCH_SLURM_RUN_OF_JOB"
"""Names the run directory to a successor of the user's script, and to a job from `resume`."""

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


def submit_successor(job_id: str, nodes: int, rundir: RunDir) -> str:
    """Returns the id of a job that waits for this one's end."""
    options = [*carried_options(job_id, nodes, rundir), f"--dependency=afterany:{job_id}"]
    script = save_batch_script(job_id, rundir, f"{job_id}_successor.sh")
    arguments = json.loads(os.environ.get(SCRIPT_ARGUMENTS, "[]"))
    return commands.sbatch(options, [str(script), *arguments], {IS_SUCCESSOR: str(rundir)})


def carried_options(job_id: str, nodes: int, rundir: RunDir) -> list[str]:
    """For sbatch, to ask for what the surrounding job has."""
    fields = commands.show_job(job_id)
    options = {option: fields.get(name) for name, option in _CARRIED_FIELDS.items()}
    options |= {option: os.environ.get(name) for name, option in _CARRIED_VARIABLES.items()}
    if not options["gpus-per-node"]:
        options["gres"] = re.sub("gres[:/]", "", fields.get("TresPerNode", ""))
    if options["gpus-per-task"]:  # it needs a count of tasks, and `check_allocation` allows one
        options["ntasks-per-node"] = "1"
    if options["cpus-per-gpu"] or ("CpusPerTres" in fields and options["cpus-per-task"] == "1"):
        options["cpus-per-task"] = None  # from Slurm 23.11 on, sbatch refuses the two together
    if options["mem-per-gpu"]:
        options["mem"] = options["mem-per-cpu"] = None
    options["nodes"] = str(nodes)  # Slurm's own count leaves out those that were lost
    if os.environ.get(JOB_RUN_DIR) == str(
        rundir
    ):  # a sweep's script takes the index as an argument
        options["array"] = job_id.partition("_")[2]
    options["output"] = filename_pattern(rundir.logs, "job-%j.log")
    words = [f"--{option}={value}" for option, value in options.items() if value]
    words += _exclusive_option(fields)
    words += ["--no-requeue"] if fields.get("Requeue") == "0" else []
    return [*words, "--no-kill"]


def _exclusive_option(fields: Mapping[str, str]) -> list[str]:
    """Slurm 26.05 added the field Exclusive, and prints OverSubscribe=NO for shared jobs too."""
    before_26_05 = "NODE" if fields.get("OverSubscribe") == "NO" else fields.get("OverSubscribe")
    kind = fields.get("Exclusive", before_26_05)
    if kind in ("USER", "MCS", "TOPO"):
        return [f"--exclusive={kind.lower()}"]
    return ["--exclusive"] if kind == "NODE" else []


def save_batch_script(job_id: str, rundir: RunDir, name: str) -> Path:
    rundir.create_slurm_folder()
    commands.call(["scontrol", "write", "batch_script", job_id, str(path := rundir.slurm / name)])
    make_private(path)
    return path


def script_arguments() -> list[str] | None:
    """Those of the batch script above this process, unless it has replaced itself with `exec`."""
    for parent in psutil.Process().parents():
        words = parent.cmdline()
        for position, word in enumerate(words[:3]):
            if word.endswith("/slurm_script"):
                return words[position + 1 :]
    return None
