"""How an agent makes one answer of its workers', so that the controller reads one for each node.

Each function gets the answers by rank. This module imports no torch.
"""

import statistics
from typing import NamedTuple, TypeVar

from monarch_slurm.checkpoint import vault
from monarch_slurm.train.reports import (
    Introduction,
    OwnTimes,
    SaveFailed,
    SnapshotKept,
    SnapshotResult,
)

T = TypeVar("T")


class Row(NamedTuple):
    """The workers of one host."""

    pids: list[int]
    staged_bytes: int
    free_gpu_bytes: int
    """The least."""


class Timing(NamedTuple):
    """Of one host's workers."""

    usual: OwnTimes
    usual_by_sample: float
    slowest: dict[int, OwnTimes]
    """By rank: the slowest, and all whose time is suspect."""


def row_of(workers: dict[int, Introduction]) -> Row:
    return Row(
        [worker.pid for worker in workers.values()],
        sum(worker.staged_bytes for worker in workers.values()),
        min(worker.free_gpu_bytes for worker in workers.values()),
    )


def row_and_stock(generation: int, workers: dict[int, Introduction]) -> tuple[Row, vault.Inventory]:
    """The stock is taken now, when the workers' own memory is no longer free."""
    return row_of(workers), vault.STORE.take_inventory(generation)


def timing_of(suspect_seconds: float, times: dict[int, OwnTimes | None]) -> Timing | None:
    if not (known := {rank: own for rank, own in times.items() if own}):
        return None
    by_step = sorted(known, key=lambda rank: known[rank].total)
    slowest = {by_step[-1], *(rank for rank in known if known[rank].total > suspect_seconds)}
    return Timing(
        known[by_step[(len(known) - 1) // 2]],
        statistics.median_low(own.total / own.samples for own in known.values()),
        {rank: known[rank] for rank in slowest},
    )


def worst_cost(results: dict[int, SnapshotResult]) -> SnapshotResult:
    """The first failure among a host's parts of a snapshot, or else the costliest part."""
    seconds = 0.0
    for result in results.values():
        if isinstance(result, SaveFailed):
            return result
        seconds = max(seconds, result.seconds)
    return SnapshotKept(seconds)


def given(answers: dict[int, T | None]) -> list[T]:
    return [answer for answer in answers.values() if answer is not None]
