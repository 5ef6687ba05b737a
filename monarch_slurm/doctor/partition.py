"""Judges a job's request against its partition's limits, requeue policy and grace time."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import TypeAlias

from monarch_slurm.doctor.findings import Finding, broken, ok, warning
from monarch_slurm.errors import InputError
from monarch_slurm.recipe.timelimit import parse_time_limit
from monarch_slurm.slurm import commands

Fields: TypeAlias = Mapping[str, str]
Options: TypeAlias = Mapping[str, str | bool]
"""The options that sbatch is given."""

_USUAL_SAVE_SECONDS = 60


def read_config() -> dict[str, str]:
    """Return Slurm's configuration, from `scontrol show config`."""
    text = commands.call(["scontrol", "show", "config"])
    return dict(re.findall(r"^(\w+) *= *(\S*)", text, re.MULTILINE))


def read_partitions() -> list[dict[str, str]]:
    """Return the fields of every partition, hidden ones included."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("SCONTROL_")}
    text = commands.call(["scontrol", "--all", "--oneliner", "show", "partition"], env=env)
    lines = [line for line in text.splitlines() if line.startswith("PartitionName=")]
    return [dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)) for line in lines]


def judge_request(
    options: Options, partitions: list[dict[str, str]], config: Fields, save_seconds: float | None
) -> Iterator[Finding]:
    """Check sbatch options against each partition's limits, grace time and requeue policy."""
    by_name = {partition["PartitionName"]: partition for partition in partitions}
    default = [name for name, fields in by_name.items() if fields.get("Default") == "YES"]
    names = str(options["partition"]).split(",") if "partition" in options else default
    choices = f"Set slurm.partition to one of: {', '.join(by_name)}."
    if not names:
        yield warning("partition", "none is named, and the site has no default", choices)
    for name in names:
        if name not in by_name:
            yield broken("partition", f"there is no partition {name}", choices)
            continue
        yield from _judge_limits(options, by_name[name])
        yield _judge_preemption(by_name[name], config, save_seconds)
    yield _judge_requeues(options, config)


def _judge_limits(options: Options, partition: Fields) -> list[Finding]:
    name, findings = partition["PartitionName"], []
    # A QOS may lift a partition's limits, and only the accounting database knows.
    beyond = warning if "qos" in options else broken
    limit, asked = partition.get("MaxTime", "UNLIMITED"), str(options.get("time", ""))
    if (most := _seconds(limit)) and asked and (_seconds(asked) or most + 1) > most:
        fix = f"Set slurm.time={limit} or less. The run is requeued as often as it needs."
        findings.append(beyond("partition", f"{name} allows {limit}, not {asked}", fix))
    nodes = _number(options.get("nodes")) or 1
    sizes = [_number(partition.get(field)) for field in ("MaxNodes", "TotalNodes")]
    largest = min((size for size in sizes if size is not None), default=nodes)
    smallest = max(_number(partition.get("MinNodes")) or 1, 1)
    if not smallest <= nodes <= largest:
        text = f"{name} takes jobs of {smallest} to {largest} nodes, not {nodes}"
        fix = "Change cluster.nodes, cluster.spare_nodes or slurm.partition."
        findings.append(beyond("partition", text, fix))
    if (state := partition.get("State", "UP")) != "UP":
        fix = "Wait, or choose another slurm.partition."
        findings.append(warning("partition", f"{name} is {state}, and starts no jobs", fix))
    if not asked and (usual := _seconds(partition.get("DefaultTime", ""))) and usual < 3600:
        text = f"slurm.time is not set, so each job gets {partition['DefaultTime']}"
        findings.append(warning("partition", text, f"Set it. {name} allows {limit}."))
    time = f"a time limit of {limit}" if most else "no time limit"
    return findings or [ok("partition", f"{name} takes up to {largest} nodes, with {time}")]


def _judge_preemption(partition: Fields, config: Fields, save_seconds: float | None) -> Finding:
    name, kind = partition["PartitionName"], config.get("PreemptType", "(null)")
    modes = set(partition.get("PreemptMode", "OFF").upper().split(","))
    by_qos = "qos" in kind
    if kind in ("(null)", "preempt/none") or not (by_qos or modes & {"REQUEUE", "CANCEL"}):
        return ok("grace", f"jobs in {name} are not ended by preemption")
    if by_qos:
        return ok("grace", "the QOS decides on preemption and its grace time: `sacctmgr show qos`")
    grace, kill_wait = (_number(partition.get("GraceTime")) or 0), _number(config.get("KillWait"))
    if "CANCEL" in modes and not grace:
        return warning(
            "grace",
            f"{name} cancels preempted jobs with no grace time, so they cannot requeue themselves",
            "Choose another slurm.partition, or submit the run again after a preemption.",
        )
    seconds, needed = grace + (kill_wait or 0), save_seconds or _USUAL_SAVE_SECONDS
    text = f"a job preempted in {name} has {seconds} s to save (GraceTime and KillWait)"
    if seconds >= needed:
        return ok("grace", text)
    takes = f"this run's saves take {needed:.0f} s" if save_seconds else "a large model needs more"
    fix = "Lower checkpoint.every_seconds to lose less, or ask the site for a longer GraceTime."
    return warning("grace", f"{text}, and {takes}", fix)


def _judge_requeues(options: Options, config: Fields) -> Finding:
    if not options.get("requeue"):
        text = "the job may not be requeued, so it can come back only by submitting a successor"
        return warning("requeue", text, "Unless the site wants that, remove it from slurm.extra.")
    default = "" if config.get("JobRequeue") != "0" else ", which overrides the site's JobRequeue=0"
    return ok("requeue", f"the job asks for --requeue{default}")


def _seconds(text: str) -> int | None:
    try:
        return parse_time_limit(text)
    except InputError:  # Slurm prints NONE for a limit that is not set.
        return None


def _number(text: object) -> int | None:
    match = re.match(r"\d+", str(text))
    return int(match[0]) if match else None
