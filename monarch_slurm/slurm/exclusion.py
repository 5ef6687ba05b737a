"""Keeps a requeued job off the nodes that have failed it."""

from collections.abc import Sequence

from monarch_slurm.slurm import commands


def choose_excluded(
    bad: Sequence[str], already: Sequence[str], partition: Sequence[str], needed: int
) -> list[str]:
    """The user's own, and our most recent ones, up to half of what the partition can spare."""
    theirs = [node for node in already if node not in bad]
    usable = set(partition) - set(theirs)
    ours = [node for node in dict.fromkeys(reversed(bad)) if node in usable]
    return [*theirs, *ours[: max(len(usable) - needed, 0) // 2 or int(len(usable) > needed)]]


def exclude(job_id: str, bad: Sequence[str], needed: int) -> None:
    """For a pending job. Holding it meanwhile is not safe: we may be killed before the release."""
    fields = commands.describe(job_id)
    already = commands.node_names(fields["ExcNodeList"]) if "ExcNodeList" in fields else []
    listing = ["sinfo", "-h", "-N", "-o", "%N", f"--partition={fields['Partition']}"]
    chosen = choose_excluded(bad, already, commands.call(listing).split(), needed)
    commands.call(["scontrol", "update", f"JobId={job_id}", f"ExcNodeList={','.join(chosen)}"])
