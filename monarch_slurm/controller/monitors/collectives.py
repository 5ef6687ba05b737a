"""Finds the ranks that cause a hang, by comparing how far all ranks have got in each group."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from monarch_slurm.worker.flight_recorder import GroupId, GroupProgress, RankProgress

_Members: TypeAlias = Mapping[int, GroupProgress]
"""The progress of each rank in one group."""

_NOTHING_YET = GroupProgress(0, 0, 0)


@dataclass(frozen=True)
class Culprits:
    """The ranks that cause a hang, and what shows it."""

    ranks: list[int]
    finding: str
    """Completes a sentence whose subject is the first of the ranks."""
    is_program_error: bool = False
    """True if the ranks call different collectives, which says nothing about their nodes."""


@dataclass(frozen=True)
class _PartlyEntered:
    """A group in which some ranks wait in a collective that the others have not started."""

    group: GroupId
    waiting: set[int]
    absent: set[int]
    number: int
    collective: str | None

    def __str__(self) -> str:
        detail = f" ({self.collective})" if self.collective else ""
        return f"collective {self.number} of {self.group.name}{detail}"


def find_culprits(
    progress: Mapping[int, RankProgress | None], node_of: Callable[[int], int]
) -> Culprits | None:
    """Name the culprits, if the evidence can. A rank that did not answer has no progress."""
    known = {rank: found for rank, found in progress.items() if found}
    if silent := sorted(progress.keys() - known.keys()):
        return Culprits(silent, "has stopped answering") if known else None
    groups = {
        group: {r: known[r].groups.get(group, _NOTHING_YET) for r in group.ranks if r in known}
        for group in sorted({group for found in known.values() for group in found.groups})
    }
    splits = [split for group, members in groups.items() for split in _splits(group, members)]
    return (
        _outside_any_collective(splits, known)
        or _skipping(splits, groups)
        or _in_stuck_collective(groups, splits, {rank: node_of(rank) for rank in known})
        or _outnumbered(splits)
    )


def _splits(group: GroupId, members: _Members) -> list[_PartlyEntered]:
    """Find the collectives that some of a group's ranks wait in, and the others have not joined."""
    least = min(own.started for own in members.values())
    waits: dict[tuple[int, str | None], set[int]] = defaultdict(set)
    for rank, own in members.items():
        if own.is_in_collective or (own.completed is None and own.started > least):
            completed = least if own.completed is None else own.completed
            waits[completed + 1, own.next_collective].add(rank)
    splits = []
    for (number, collective), waiting in waits.items():
        absent = {rank for rank, own in members.items() if own.started < number}
        for (other_number, other), ranks in waits.items():
            absent |= ranks if other_number == number and other != collective else set()
        if absent:
            splits.append(_PartlyEntered(group, waiting, absent, number, collective))
    return splits


def _outside_any_collective(
    splits: list[_PartlyEntered], known: Mapping[int, RankProgress]
) -> Culprits | None:
    """Find ranks that others wait for, and that are themselves in no collective."""
    busy = {rank for split in splits for rank in split.waiting} | {
        rank
        for rank, found in known.items()
        if found.is_in_send_or_recv or any(own.is_in_collective for own in found.groups.values())
    }
    if not (ranks := sorted({rank for split in splits for rank in split.absent} - busy)):
        return None
    split = next(split for split in splits if ranks[0] in split.absent)
    finding = f"has kept the others waiting in {split}"
    if known[ranks[0]].groups.get(split.group, _NOTHING_YET).enqueued >= split.number:
        finding += ". Its host has enqueued that, but its GPU is stuck in earlier work"
    return Culprits(ranks, finding)


def _skipping(splits: list[_PartlyEntered], groups: Mapping[GroupId, _Members]) -> Culprits | None:
    """Find ranks that used to call the collective that others wait in, and now left it out."""
    found = [
        (rank, split)
        for split in splits
        for rank in split.absent
        if split.collective in groups[split.group][rank].left_out
    ]
    ranks = {rank for rank, _ in found}
    if not ranks or any(split.waiting <= ranks for _, split in found):
        return None
    _, split = min(found, key=lambda pair: pair[0])
    finding = f"has skipped {split}, in which others wait"
    return Culprits(sorted(ranks), finding, is_program_error=True)


def _in_stuck_collective(
    groups: Mapping[GroupId, _Members], splits: list[_PartlyEntered], nodes: Mapping[int, int]
) -> Culprits | None:
    """Find ranks in a collective that its whole group has started, if they are all on one node."""
    explained = {(split.group, rank) for split in splits for rank in split.waiting}
    stuck = {
        rank: f"collective {own.completed + 1} of {group.name}"
        for group, members in groups.items()
        if len(members) == len(group.ranks)
        for rank, own in members.items()
        if own.completed is not None and own.is_in_collective and (group, rank) not in explained
    }
    has_other_nodes = len({*nodes.values()}) > 1
    if len({nodes[rank] for rank in stuck}) != 1 or not (len(stuck) == 1 or has_other_nodes):
        return None
    finding = f"has not completed {stuck[min(stuck)]}, although the whole group has started it"
    return Culprits(sorted(stuck), finding)


def _outnumbered(splits: list[_PartlyEntered]) -> Culprits | None:
    """If the ranks wait for each other in just two collectives, name the minority.

    The smaller group decides, because the larger one also has ranks that took no part.
    """
    if len(splits) != 2 or not all(a.absent & b.waiting for a, b in (splits, splits[::-1])):
        return None
    one, other = sorted(splits, key=lambda split: len(split.group.ranks))
    few, many = sorted((one.waiting, other.waiting & one.absent), key=len)
    if len(few) == len(many):
        return None
    own, theirs = (one, other) if few == one.waiting else (other, one)
    finding = f"has entered {own}, while most of its peers wait in {theirs}"
    return Culprits(sorted(few), finding, is_program_error=True)


def tabulate(progress: Mapping[int, RankProgress | None]) -> str:
    """Make a table with one line for each rank and group, for a person to read."""
    lines = ["rank\tgroup\tenqueued\tstarted\tcompleted\tnext collective"]
    for rank, found in sorted(progress.items()):
        lines += [] if found else [f"{rank}\tno answer"]
        for group, own in sorted(found.groups.items()) if found else ():
            counts = (own.enqueued, own.started, own.completed)
            cells = (rank, group.name, *counts, own.next_collective)
            lines.append("\t".join("-" if cell is None else str(cell) for cell in cells))
    return "\n".join(lines) + "\n"
