"""Reads the site's partitions and settings, and finds how long a preempted job has to save."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from monarch_slurm.errors import SlurmError
from monarch_slurm.slurm import commands

Fields: TypeAlias = Mapping[str, str]
Options: TypeAlias = Mapping[str, str | bool]
"""The options that sbatch is given."""

_DEFAULT_KILL_WAIT = 30


@dataclass(frozen=True)
class GraceTime:
    """The seconds from a preemption's signal to the end of the job, and what that is based on."""

    seconds: int | None
    """None if the job is not ended by preemption."""
    source: str


def read_partitions() -> list[dict[str, str]]:
    """Return the fields of every partition, hidden ones included."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("SCONTROL_")}
    text = commands.call(["scontrol", "--all", "--oneliner", "show", "partition"], env=env)
    lines = [line for line in text.splitlines() if line.startswith("PartitionName=")]
    return [dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)) for line in lines]


def read_config() -> dict[str, str]:
    """Return the settings of slurm.conf."""
    shown = commands.call(["scontrol", "show", "config"])
    return dict(re.findall(r"^(\w+) *= *(\S*)", shown, re.MULTILINE))


def partition_names(options: Options, partitions: list[dict[str, str]]) -> list[str]:
    """The partitions that a job with these options may run in."""
    default = [fields["PartitionName"] for fields in partitions if fields.get("Default") == "YES"]
    return str(options["partition"]).split(",") if "partition" in options else default


def is_preempted_by_qos(config: Fields) -> bool:
    """Whether a job's QOS, and not its partition, decides on preemption and the grace time."""
    return "qos" in config.get("PreemptType", "")


def partition_grace(partition: Fields, config: Fields) -> GraceTime:
    """The grace time in a partition, on a cluster that does not preempt by QOS."""
    name, modes = partition["PartitionName"], partition.get("PreemptMode", "OFF").upper().split(",")
    is_off = config.get("PreemptType", "(null)") in ("(null)", "preempt/none")
    if is_off or not {*modes} & {"REQUEUE", "CANCEL"}:
        return GraceTime(None, f"jobs in {name} are not ended by preemption")
    return _or_kill_wait(int(partition.get("GraceTime", 0)), f"partition {name}", config)


def _or_kill_wait(grace: int, owner: str, config: Fields) -> GraceTime:
    """A job must requeue itself before GraceTime ends, so KillWait counts only without one."""
    if grace:
        return GraceTime(grace, f"the GraceTime of {owner}")
    kill_wait = int(config.get("KillWait", _DEFAULT_KILL_WAIT))
    return GraceTime(kill_wait, f"KillWait, as {owner} has no GraceTime")


def ask_grace_time(options: Options) -> GraceTime:
    """The shortest grace time that a job with these options may get, or else Slurm's default."""
    if name := os.environ.get("SBATCH_PARTITION"):
        options = {"partition": name, **options}
    try:
        config = read_config()
        if is_preempted_by_qos(config):
            qos = options.get("qos") or os.environ.get("SBATCH_QOS")
            if not qos:
                return _assumed("the QOS decides, and slurm.qos names none")
            if (grace := commands.qos_grace_seconds(str(qos))) is None:
                return _assumed(f"Slurm knows no QOS {qos}")
            return _or_kill_wait(grace, f"QOS {qos}", config)
        partitions = read_partitions()
    except SlurmError:
        return _assumed("Slurm does not answer here")
    names = partition_names(options, partitions)
    found = [partition_grace(p, config) for p in partitions if p["PartitionName"] in names]
    if not found:
        return _assumed(f"Slurm has no {f'partition {names[0]}' if names else 'default partition'}")
    return min(found, key=lambda grace: (grace.seconds is None, grace.seconds))


def _assumed(reason: str) -> GraceTime:
    return GraceTime(_DEFAULT_KILL_WAIT, f"assumed to be Slurm's default, as {reason}")
