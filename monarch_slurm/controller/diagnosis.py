"""Picks the first failure out of the many that it sets off, and says what kind it is."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from monarch_slurm import events
from monarch_slurm.actor import ActorError, MeshFailure
from monarch_slurm.errors import InputError
from monarch_slurm.report.logs import last_lines, tail
from monarch_slurm.rocm.faults import Fault, recognise
from monarch_slurm.train.reports import (
    CorruptionError,
    GpuNotFreedError,
    NonFiniteLossError,
    step_of,
)

if TYPE_CHECKING:
    from monarch_slurm.controller.generation import Generation

_ABORT_LINES = 100
"""Native stacks can follow an abort's message, and fill the part of the log that we show."""
_MOST_LOGS_READ = 64

_LOST_PEER = re.compile(
    r"by peer|Broken pipe|gloo/transport|ncclRemoteError|DistNetworkError|has left the loop"
    r"|SupervisionError|buffer's process on|buffer on .* was silent"
)
_OUT_OF_MEMORY = re.compile(
    r"OutOfMemoryError|^MemoryError|HSA_STATUS_ERROR_OUT_OF_RESOURCES|can't allocate memory", re.M
)
_GPU_FAULT = re.compile(
    r"Memory access fault by GPU|HW Exception by GPU|Memory critical error by agent"
    r"|HSA_STATUS_ERROR_|\b(HIP|CUDA) error|uncorrectable ECC"
)


def is_echo(failure: MeshFailure) -> bool:
    """Whether the rank only noticed that another had gone."""
    return failure.host_lost or bool(failure.error and _LOST_PEER.search(failure.error.traceback))


def classify(text: str, otherwise: events.FailureCause) -> events.FailureCause:
    """By a traceback, or by the end of a dead worker's log."""
    if _OUT_OF_MEMORY.search(text):
        return "out_of_memory"
    return "gpu_fault" if _GPU_FAULT.search(text) else otherwise


def node_failure(loss: events.NodeLost, generation: "Generation", silence: float) -> events.Failed:
    return events.Failed(
        cause="node_lost",
        step=generation.step,
        detail=f"Node {loss.host} was lost: {loss.reason}.",
        rank=generation.first_rank_on(loss.node),
        host=loss.host,
        node=loss.node,
        unnoticed=silence,
    )


def first_cause(
    failures: Sequence[MeshFailure], generation: "Generation"
) -> events.Failed | events.Aborted:
    """`failures` are in order of arrival."""
    suspects = [failure for failure in failures if not is_echo(failure)] or failures[:1]
    failure = next(
        (f for f in suspects[:_MOST_LOGS_READ] if not _is_victim(_last_words(f, generation))),
        suspects[0],
    )
    if failure.error:
        return exception_failure(failure.error, generation)
    rank, host, label = failure.ranks[0], failure.host, generation.label
    log = "" if "\n" in failure.reason else tail(generation.log_of(rank))
    log = re.sub(r"(?s)\n  .*(?=\n  --- rank )", "", log)  # less its predecessors' lines
    words = _last_words(failure, generation)
    return events.Failed(
        cause=classify(words, "worker_died"),
        step=generation.step,
        detail=f"{_who(label, rank)} on {host} died: {failure.reason.rstrip('.')}.{log}"
        + _explanation(recognise(words)),
        rank=rank,
        host=host,
        node=None if _is_victim(words) else generation.place_of(rank)[0],  # which earns no strike
    )


def _last_words(failure: MeshFailure, generation: "Generation") -> str:
    if failure.error:
        return failure.error.traceback
    count = _ABORT_LINES if "SIGABRT" in failure.reason else 12
    lines = last_lines(generation.log_of(failure.ranks[0]), count)
    return "\n".join([failure.reason, "\n".join(["", *lines]).rpartition("\n--- rank ")[2]])


def _is_victim(words: str) -> bool:
    return (fault := recognise(words)) is not None and fault.kind == "victim"


def _explanation(fault: Fault | None) -> str:
    return f"\n{fault.meaning} {fault.fix}" if fault else ""


def _who(label: str, rank: int) -> str:
    return f"Rank {rank}" if label == "rank" else f"The {label}"


def exception_failure(
    error: ActorError, generation: "Generation"
) -> events.Failed | events.Aborted:
    rank, host, exception = error.rank, error.host, error.exception
    if isinstance(exception, InputError) and generation.refuses_bad_input:
        return events.Aborted(error=str(exception))
    if isinstance(exception, CorruptionError):
        return _corruption(exception.args[0], generation)
    cause = classify(error.traceback, "exception")
    detail = f"{_who(generation.label, rank)} on {host} raised an exception.\n"
    detail += error.traceback.rstrip()
    if isinstance(exception, NonFiniteLossError):
        cause, detail = "non_finite_loss", f"Non-finite loss. {exception}"
    elif isinstance(exception, GpuNotFreedError):
        cause = "gpu_not_freed"
    elif fault := recognise(error.traceback):
        detail += _explanation(fault)
    elif cause == "out_of_memory":
        detail += "\nLower the micro-batch (train.micro_batch), then resume."
    step = step_of(error.traceback)
    # A fault of the hardware or of a peer says nothing about the step.
    is_repeatable = step and cause != "gpu_fault" and not _LOST_PEER.search(error.traceback)
    return events.Failed(
        cause=cause,
        step=step - 1 if step else generation.step,
        detail=detail,
        rank=rank,
        host=host,
        node=generation.place_of(rank)[0],
        signature=type(exception).__name__ if is_repeatable else None,
    )


def _corruption(rank: int | None, generation: "Generation") -> events.Failed:
    detail = "The replicas' states differ, so one of them is corrupt. "
    if rank is None:
        detail += "No majority shows which."
        return events.Failed(cause="corruption", step=generation.step, detail=detail)
    node, host = generation.place_of(rank)
    detail += f"It is replica {generation.replica_of(rank)}: rank {rank} on {host}."
    return events.Failed(
        cause="corruption", step=generation.step, detail=detail, rank=rank, host=host, node=node
    )
