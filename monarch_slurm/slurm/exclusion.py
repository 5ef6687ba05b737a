"""Keeps a requeued job off the nodes that have failed it."""

from collections.abc import Sequence

from monarch_slurm.errors import SlurmError
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.job import SlurmJob
from monarch_slurm.slurm.successor import carried_options


def choose_excluded(
    bad: Sequence[str], already: Sequence[str], partition: Sequence[str], needed: int
) -> list[str]:
    """The user's own, and our most recent ones, up to half of what the partition can spare."""
    theirs = [node for node in already if node not in bad]
    usable = set(partition) - set(theirs)
    ours = [node for node in dict.fromkeys(reversed(bad)) if node in usable]
    return [*theirs, *ours[: max(len(usable) - needed, 0) // 2 or int(len(usable) > needed)]]


def plan_exclusion(job: SlurmJob, rundir: RunDir, bad: Sequence[str]) -> list[str]:
    """The job's new ExcNodeList. It has only as many of the `bad` hosts as the job can do without.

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
    """Slurm's own answer, which covers constraints, reservations and nodes that are down."""
    trial = ["sbatch", "--test-only", *options, f"--exclude={','.join(excluded)}", "--wrap=true"]
    try:
        commands.call(trial, env=commands.environment_without_job())
    except SlurmError as error:  # any other refusal, as by a site's filter, is not about nodes
        return "node configuration is not available" not in str(error)
    return True


def set_excluded_nodes(job_id: str, nodes: Sequence[str]) -> None:
    """For a pending job. Holding it meanwhile is not safe: we may be killed before the release."""
    commands.call(["scontrol", "update", f"JobId={job_id}", f"ExcNodeList={','.join(nodes)}"])
