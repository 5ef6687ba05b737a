"""Picks the first failure out of the many that it sets off."""

import re
from collections.abc import Sequence

from monarch_slurm import events
from monarch_slurm.actor import ActorError, MeshFailure
from monarch_slurm.report.logs import tail
from monarch_slurm.rundir import RunDir
from monarch_slurm.train.reports import NonFiniteLossError

_LOST_PEER = re.compile(r"by peer|Broken pipe|gloo/transport|ncclRemoteError|DistNetworkError")


def is_echo(failure: MeshFailure) -> bool:
    """Whether the rank only noticed that another had gone."""
    return failure.error is not None and bool(_LOST_PEER.search(failure.error.traceback))


def first_cause(failures: Sequence[MeshFailure], rundir: RunDir, step: int) -> events.Failed:
    """`failures` are in order of arrival."""
    failure = min(failures, key=is_echo)
    rank, host = failure.ranks[0], failure.host
    if failure.error:
        return exception_failure(failure.error, step)
    if failure.host_lost:
        detail = f"Node {host} was lost: {failure.reason}."
        return events.Failed(cause="node_lost", step=step, detail=detail, rank=rank, host=host)
    detail = f"Rank {rank} on {host} died: {failure.reason}.{tail(rundir.rank_log(rank))}"
    return events.Failed(cause="worker_died", step=step, detail=detail, rank=rank, host=host)


def exception_failure(error: ActorError, step: int) -> events.Failed:
    rank, host = error.rank, error.host
    if isinstance(error.exception, NonFiniteLossError):
        detail, step = f"Non-finite loss. {error.exception}", error.exception.args[0] - 1
        return events.Failed(
            cause="non_finite_loss", step=step, detail=detail, rank=rank, host=host
        )
    detail = f"Rank {rank} on {host} raised an exception.\n{error.traceback.rstrip()}"
    if type(error.exception).__name__ == "OutOfMemoryError":
        detail += "\nLower train.micro_batch, then resume."
    return events.Failed(cause="exception", step=step, detail=detail, rank=rank, host=host)
