"""Picks the first failure out of the many that it sets off."""

import re
from collections.abc import Sequence

from monarch_slurm import events
from monarch_slurm.actor import ActorError, MeshFailure
from monarch_slurm.report.logs import tail
from monarch_slurm.rundir import RunDir
from monarch_slurm.train.reports import NonFiniteLossError

_LOST_PEER = re.compile(
    r"by peer|Broken pipe|gloo/transport|ncclRemoteError|DistNetworkError|has left the loop"
)


def is_echo(failure: MeshFailure) -> bool:
    """Whether the rank only noticed that another had gone."""
    return failure.error is not None and bool(_LOST_PEER.search(failure.error.traceback))


def first_cause(
    failures: Sequence[MeshFailure], rundir: RunDir, step: int, label: str
) -> events.Failed:
    """`failures` are in order of arrival. `label` names the workers' logs."""
    failure = min(failures, key=lambda failure: (not failure.host_lost, is_echo(failure)))
    rank, host = next(iter(failure.ranks), None), failure.host
    if failure.error:
        return exception_failure(failure.error, step, label)
    if failure.host_lost or rank is None:
        detail = f"Node {host} was lost: {failure.reason}."
        return events.Failed(cause="node_lost", step=step, detail=detail, rank=rank, host=host)
    log = "" if "\n" in failure.reason else tail(rundir.rank_log(rank, label))
    detail = f"{_who(label, rank)} on {host} died: {failure.reason.rstrip('.')}.{log}"
    return events.Failed(cause="worker_died", step=step, detail=detail, rank=rank, host=host)


def _who(label: str, rank: int) -> str:
    return f"Rank {rank}" if label == "rank" else f"The {label}"


def exception_failure(error: ActorError, step: int, label: str) -> events.Failed:
    rank, host = error.rank, error.host
    if isinstance(error.exception, NonFiniteLossError):
        detail, step = f"Non-finite loss. {error.exception}", error.exception.args[0] - 1
        return events.Failed(
            cause="non_finite_loss", step=step, detail=detail, rank=rank, host=host
        )
    detail = f"{_who(label, rank)} on {host} raised an exception.\n{error.traceback.rstrip()}"
    if type(error.exception).__name__ == "OutOfMemoryError":
        detail += "\nLower the micro-batch (train.micro_batch), then resume."
    return events.Failed(cause="exception", step=step, detail=detail, rank=rank, host=host)
