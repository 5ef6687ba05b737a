"""The controller's part in a script's warm starts: it keeps spares warm, and reports each start."""

from collections.abc import Sequence

from monarch_slurm.controller.context import GenerationContext
from monarch_slurm.worker.preload.record import ImportRecord
from monarch_slurm.worker.preload.standbys import latest_records, offer_records
from monarch_slurm.worker.script import RunnerInfo

_POLL_SECONDS = 1
_ANSWER_SECONDS = 60


def keep_spares_warm(context: GenerationContext, members: Sequence[int]) -> None:
    """Pass a member's records of imports to the idle nodes. It raises as the generation ends."""
    pool = context.pool
    offered: dict[int, list[ImportRecord]] = {}
    while True:
        context.clock.sleep(_POLL_SECONDS)
        context.require_current()
        hosts = pool.hub.hosts.copy()
        idle = [host for node, host in hosts.items() if node not in members]
        # The last member is asked, because rank 0 often imports more than the others do.
        if not idle or (source := hosts.get(members[-1])) is None:
            continue
        answer = pool.ask_agents([source], latest_records)[source]
        if answer.wait(_ANSWER_SECONDS) and not answer.exception() and answer.get():
            records = [record.for_any_rank() for record in answer.get()]
            behind = [host for host in idle if offered.get(host) != records]
            pool.tell_agents(behind, offer_records, *records)
            offered |= dict.fromkeys(behind, records)


def describe_start(workers: Sequence[RunnerInfo]) -> tuple[bool, str | None]:
    """Return whether all ranks are warm, and the note of the first that is cold or has one."""
    is_warm = all(worker.is_warm for worker in workers)
    for rank, worker in enumerate(workers):
        if worker.note and worker.is_warm == is_warm:
            is_shared = all(other.note == worker.note for other in workers)
            return is_warm, worker.note if is_shared else f"on rank {rank}, {worker.note}"
    return is_warm, None
