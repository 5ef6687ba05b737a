"""A node's memory snapshots: its own ranks' and its buddy's. These functions run in its agent.

There are two slots, which all ranks fill in turn, so that one is whole while the other is written.
The memory is anonymous, and is freed with the agent however that ends.
"""

import contextlib
import mmap
import os
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import psutil

from monarch_slurm.actor import Future, runtime
from monarch_slurm.actor.calls import run_in
from monarch_slurm.actor.consecutive import Consecutive
from monarch_slurm.actor.memfd import memfd_create
from monarch_slurm.actor.messages import RELAY_PROC
from monarch_slurm.checkpoint.convoy import Convoys
from monarch_slurm.checkpoint.manifest import Position
from monarch_slurm.rdma import RDMABuffer
from monarch_slurm.recipe.layout import Layout

Key: TypeAlias = tuple[int, int, int]


@dataclass(frozen=True)
class Label:
    """Which buffer of which generation."""

    generation: int
    slot: int
    rank: int
    size: int


@dataclass(frozen=True)
class Piece:
    """One rank's whole part of a snapshot."""

    label: Label
    layout: Layout
    position: Position
    reports: bytes
    """Rank 0's latest, pickled, which the controller may not have lived to log."""

    @property
    def key(self) -> Key:
        """The same for all pieces of a snapshot, and greater for a newer one."""
        return self.position.step, self.label.generation, self.label.slot


@dataclass(frozen=True)
class Holding:
    piece: Piece
    path: str
    """By which processes of its own host open it."""
    handle: RDMABuffer
    index: bytes
    """Where its tensors lie, pickled."""


class Inventory(NamedTuple):
    """Of one node. It is plain and small, as the controller reads one for each."""

    ranks: dict[Key, list[list[int]]]
    """For each snapshot, the spans of ranks whose pieces are here."""
    firsts: list[Piece]
    """Rank 0's."""
    room: int
    """The bytes that snapshots could have."""


@dataclass(frozen=True)
class Snapshot:
    """One that is whole, and where its pieces are."""

    first: Piece
    block: int
    """So many ranks in a row have the same holders."""
    holders: list[Consecutive]
    """For each copy, by block."""

    def holders_of(self, rank: int) -> list[int]:
        return [hosts[rank // self.block] for hosts in self.holders]


class _Buffer:
    def __init__(self, label: Label) -> None:
        self.label = label
        self.piece: Piece | None = None
        self.index = b""
        self._descriptor = memfd_create("snapshot")
        os.ftruncate(self._descriptor, label.size)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.memory = memoryview(mmap.mmap(self._descriptor, label.size))
        self._handle: RDMABuffer | None = None

    def handle(self) -> RDMABuffer:
        if not (self._handle and self._handle._is_exposed()):  # a new controller has a new key
            self._handle = RDMABuffer(self.memory)
        return self._handle

    def close(self) -> None:
        if self._handle:
            self._handle._withdraw()
        os.close(self._descriptor)


_lock = threading.Lock()
_buffers: dict[tuple[int, int], _Buffer] = {}
_generation = 0
_to_buddy: Convoys[Holding] = Convoys()
_asking = threading.Lock()
_asked: dict[tuple[int, Key], Future[list[dict[int, Holding]]]] = {}


def _claim(label: Label) -> _Buffer:
    with _lock:
        if label.generation < _generation:
            raise RuntimeError("That generation has ended.")
        key = (label.slot, label.rank)
        buffer = _buffers.get(key)
        # Unless this is the first use of an inherited buffer, the slot's older ones have no heirs.
        if not (
            buffer and buffer.label == replace(label, generation=buffer.label.generation) != label
        ):
            for other, held in list(_buffers.items()):
                if other[0] == label.slot and held.label.generation < label.generation:
                    _buffers.pop(other).close()
        buffer = _buffers[key] = _buffers.get(key) or _Buffer(label)
        buffer.label, buffer.piece = label, None
        return buffer


def _seal(buffer: _Buffer, piece: Piece, index: bytes) -> None:
    with _lock:
        if buffer.label == piece.label and piece.label.generation >= _generation:
            buffer.piece, buffer.index = piece, index


def open_slot(label: Label) -> str:
    """What the buffer held is given up. Returns the path by which to map it."""
    return _claim(label).path


def seal(piece: Piece, index: bytes, buddy: int | None) -> None:
    """The buffer is whole. Returns when the buddy has its copy."""
    buffer = _buffers[piece.label.slot, piece.label.rank]
    _seal(buffer, piece, index)
    if buddy is not None:
        relay = runtime.current().relay
        _to_buddy.join(
            piece.key,
            Holding(piece, buffer.path, buffer.handle(), index),
            expected=len(relay.children()) if relay else 1,
            send=lambda originals: run_in([(buddy, RELAY_PROC)], _keep_copies, originals).get(),
        )


def _keep_copies(originals: list[Holding]) -> None:
    buffers = [_claim(original.piece.label) for original in originals]
    copying = [o.handle.read_into(b.memory) for o, b in zip(originals, buffers, strict=True)]
    for original, buffer, copied in zip(originals, buffers, copying, strict=True):
        copied.get()
        _seal(buffer, original.piece, original.index)


def holding_of(host: int, key: Key, rank: int) -> Holding:
    """For a worker of this node. The node asks each other node once."""
    with _asking:  # not `_lock`, for which the relay may be waiting
        answer = _asked.get((host, key)) or run_in([(host, RELAY_PROC)], _holdings, key)
        _asked[host, key] = answer
    return answer.get()[0][rank]


def _holdings(key: Key) -> dict[int, Holding]:
    with _lock:
        return {
            held.label.rank: Holding(held.piece, held.path, held.handle(), held.index)
            for held in _buffers.values()
            if held.piece and held.piece.key == key
        }


def take_stock(generation: int) -> Inventory:
    """Older generations can no longer change what is held."""
    global _generation
    with _lock:
        _generation = max(_generation, generation)
        _asked.clear()
        pieces = [held.piece for held in _buffers.values() if held.piece]
        room = free_bytes() + sum(buffer.label.size for buffer in _buffers.values())
    ranks = {
        key: Consecutive(sorted(piece.label.rank for piece in pieces if piece.key == key)).spans
        for key in {piece.key for piece in pieces}
    }
    return Inventory(ranks, [piece for piece in pieces if piece.label.rank == 0], room)


def keep_only(kept: Key | None, generation: int) -> None:
    """Forget all snapshots from before `generation` but one: the others are of a future undone."""
    with _lock:
        for buffer in _buffers.values():
            if buffer.piece and buffer.piece.key != kept and buffer.label.generation < generation:
                buffer.piece = None


def empty() -> None:
    with _lock:
        while _buffers:
            _buffers.popitem()[1].close()


def free_bytes() -> int:
    """Within the machine, the job's cgroups and Slurm's own limit. Page cache counts as free."""
    rooms = [psutil.virtual_memory().available]
    if megabytes := int(os.environ.get("SLURM_MEM_PER_NODE") or 0):
        rooms.append(megabytes * 2**20 - sum(b.label.size for b in _buffers.values()))
    with contextlib.suppress(OSError):
        rooms += cgroup_rooms(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup").read_text())
    return min(rooms)


def cgroup_rooms(root: Path, membership: str) -> list[int]:
    rooms = []
    for line in membership.splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit_name = "memory.limit_in_bytes" if controllers else "memory.max"
        used_names = ("total_rss", "total_shmem") if controllers else ("anon", "shmem")
        for group in (Path(path), *Path(path).parents):
            folder = root / controllers / str(group).lstrip("/")
            with contextlib.suppress(OSError, ValueError):
                words = (folder / "memory.stat").read_text().split()
                stat = dict(zip(words[::2], words[1::2], strict=True))
                used = sum(int(stat.get(name, 0)) for name in used_names)
                rooms.append(int((folder / limit_name).read_text()) - used)
    return rooms
