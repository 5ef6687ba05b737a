"""How an agent makes one answer of its workers', so that the controller reads one for each node.

Each function gets the answers by rank. This module imports no torch.

Has a new worker wait for those of its node that were killed, as it needs their memory.
"""

import statistics
import time
from typing import NamedTuple, TypeVar

from monarch_slurm.actor import RELAY_PROC, current_runtime, run_on_procs
from monarch_slurm.actor.host import current_relay
from monarch_slurm.checkpoint import snapshot_store
from monarch_slurm.worker.protocol import (
    RankTimes,
    SaveFailed,
    SnapshotKept,
    SnapshotResult,
    WorkerInfo,
)

T = TypeVar("T")


class HostWorkers(NamedTuple):
    """The workers of one host."""

    pids: list[int]
    staged_bytes: int
    free_gpu_bytes: int
    """The least."""


class HostTimes(NamedTuple):
    """Of one host's workers."""

    usual: RankTimes
    usual_by_sample: float
    slowest: dict[int, RankTimes]
    """By rank: the slowest, and all whose time is suspect."""


def summarize_workers(workers: dict[int, WorkerInfo]) -> HostWorkers:
    return HostWorkers(
        [worker.pid for worker in workers.values()],
        sum(worker.staged_bytes for worker in workers.values()),
        min(worker.free_gpu_bytes for worker in workers.values()),
    )


def summarize_with_inventory(
    generation: int, workers: dict[int, WorkerInfo]
) -> tuple[HostWorkers, snapshot_store.HostInventory]:
    """The stock is taken now, when the workers' own memory is no longer free."""
    return summarize_workers(workers), snapshot_store.STORE.take_inventory(generation)


def summarize_times(suspect_seconds: float, times: dict[int, RankTimes | None]) -> HostTimes | None:
    if not (known := {rank: own for rank, own in times.items() if own}):
        return None
    by_step = sorted(known, key=lambda rank: known[rank].total)
    slowest = {by_step[-1], *(rank for rank in known if known[rank].total > suspect_seconds)}
    return HostTimes(
        known[by_step[(len(known) - 1) // 2]],
        statistics.median_low(own.total / own.samples for own in known.values()),
        {rank: known[rank] for rank in slowest},
    )


def worst_snapshot(results: dict[int, SnapshotResult]) -> SnapshotResult:
    """The first failure among a host's parts of a snapshot, or else the costliest part."""
    seconds = 0.0
    for result in results.values():
        if isinstance(result, SaveFailed):
            return result
        seconds = max(seconds, result.seconds)
    return SnapshotKept(seconds)


def without_none(answers: dict[int, T | None]) -> list[T]:
    return [answer for answer in answers.values() if answer is not None]


EXIT_SECONDS = 60


def are_predecessors_gone() -> bool:
    """In a worker. False if one has outlived SIGKILL for too long."""
    return run_on_procs([(current_runtime().host, RELAY_PROC)], _await_ends).get()[0]


def _await_ends() -> bool:
    relay, deadline = current_relay(), time.monotonic() + EXIT_SECONDS
    while relay and relay.has_procs_ending():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True
