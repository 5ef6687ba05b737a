"""The replicas that live apart, each with processes of its own. They outlast a generation."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace

from torch.distributed import TCPStore

from monarch_slurm.actor import Extent, Future, HostMesh, ProcMesh
from monarch_slurm.actor.network import Hub, serve_store
from monarch_slurm.controller.diagnosis import classify, tells_of_lost_peer
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import events, replica_label
from monarch_slurm.worker.process import JoiningWorker
from monarch_slurm.worker.protocol import Assignment

_START_SECONDS = 600
_LONGEST_PAUSE_SECONDS = 300


@dataclass
class Replica:
    number: int
    nodes: list[int]
    hosts: list[int]
    procs: ProcMesh
    assignment: Assignment
    store: TCPStore
    """For these processes alone. After an RCCL error torch sets a key in the store, outside any
    prefix, that tells every process which uses the store to dump its state and abort."""
    started_at: float = field(default_factory=time.monotonic)
    recruit: JoiningWorker | None = None
    """Until it is admitted, if it was started while the others trained."""
    started: Future[None] | None = None
    has_state: bool = False
    has_failed: bool = False


class ReplicaPool:
    def __init__(
        self, hub: Hub, layout: ParallelDims, procs_per_node: int, assignment: Assignment
    ) -> None:
        self.members: dict[int, Replica] = {}
        self.recruits: dict[int, Replica] = {}
        self.longest_pause = 0.0
        self._hub, self._layout, self._assignment = hub, layout, assignment
        self.per_host = min(layout.per_replica, procs_per_node)
        self._on_a_node = procs_per_node // self.per_host
        self._false_starts: Counter[int] = Counter()
        self._not_before: dict[int, float] = {}

    def in_order(self) -> list[Replica]:
        return [self.members[number] for number in sorted(self.members)]

    def as_mesh(self) -> ProcMesh:
        procs = [proc for replica in self.in_order() for proc in replica.procs.proc_ids]
        extent = Extent(["hosts", "gpus"], [len(procs) // self.per_host, self.per_host])
        return ProcMesh(extent, procs)

    def is_sound(self, replica: Replica) -> bool:
        hosts = [self._hub.hosts.get(node) for node in replica.nodes]
        return not replica.has_failed and hosts == replica.hosts

    def keep_only(self, nodes: Sequence[int], away: Set[int]) -> None:
        for replica in (*self.members.values(), *self.recruits.values()):
            if not self.is_sound(replica) or replica.number in away or {*replica.nodes} - {*nodes}:
                self.dismiss(replica)

    def dismiss(self, replica: Replica) -> Future[None]:
        self.members.pop(replica.number, None)
        self.recruits.pop(replica.number, None)
        return replica.procs.kill()

    def dismiss_all(self) -> list[Future[None]]:
        return [*map(self.dismiss, [*self.members.values(), *self.recruits.values()])]

    def fill_vacancies(self, nodes: Sequence[int], away: Set[int]) -> Iterator[Replica]:
        """Starts processes, as members. Replicas that share a node keep their places on it."""
        placed = (*self.members.values(), *self.recruits.values())
        if len(placed) == self._layout.replicate:
            return
        homes = {replica.number // self._on_a_node: replica.nodes for replica in placed}
        taken = {node for home in homes.values() for node in home}
        hosts, size = self._hub.hosts.copy(), self._layout.per_replica // self.per_host
        free = [node for node in nodes if node in hosts and node not in taken]
        for number in sorted({*range(self._layout.replicate)} - {r.number for r in placed} - away):
            if number // self._on_a_node not in homes and len(free) >= size:
                homes[number // self._on_a_node], free = free[:size], free[size:]
            home = homes.get(number // self._on_a_node, [])
            is_due = time.monotonic() >= self._not_before.get(number, 0)
            if home and is_due and hosts.keys() >= {*home}:
                yield self._start(number, home, [hosts[node] for node in home])

    def _start(self, number: int, nodes: list[int], hosts: list[int]) -> Replica:
        mesh = HostMesh(Extent(["hosts"], [len(hosts)]), hosts)
        store = serve_store(address := self._hub.connection_info.address)
        assignment = replace(
            self._assignment,
            layout=replace(self._layout, replicate=1),
            first_rank=number * self._layout.per_replica,
            store=(address, store.port),
        )
        procs = mesh.spawn_procs({"gpus": self.per_host}, name=replica_label(number))
        return Replica(number, nodes, hosts, procs, assignment, store)

    def recruit(self, replica: Replica, stored: StoredRecipe, free_gpu_bytes: int | None) -> None:
        assignment = replace(replica.assignment, free_gpu_bytes=free_gpu_bytes)
        replica.recruit = replica.procs.spawn("recruit", JoiningWorker, stored, assignment)
        replica.started = replica.recruit.initialized
        self.recruits[replica.number] = replica

    def ready_recruits(self) -> list[Replica]:
        return [
            replica
            for replica in self.recruits.values()
            if replica.started and replica.started.done() and not replica.started.exception()
        ]

    def admit_recruits(self) -> None:
        for replica in self.ready_recruits():
            assert replica.recruit
            replica.recruit.stop(timeout=None)
            self.members[replica.number] = self.recruits.pop(replica.number)

    def dismiss_failed_recruits(self) -> Iterator[events.ReplicaNotStarted]:
        for number, replica in list(self.recruits.items()):
            assert replica.started
            is_late = time.monotonic() - replica.started_at > _START_SECONDS
            late = f"it was not ready in {_START_SECONDS} s" if is_late else None
            if problem := replica.started.exception() if replica.started.done() else late:
                self.note_failure(replica)
                self.dismiss(replica)
                node = replica.nodes[getattr(problem, "rank", 0) // self.per_host]
                reason = str(problem)
                is_innocent = classify(reason, "exception") == "out_of_memory"
                is_innocent |= tells_of_lost_peer(reason)
                yield events.ReplicaNotStarted(
                    replica=number, reason=reason, node=None if is_innocent else node
                )

    def note_failure(self, replica: Replica) -> None:
        """If it never made a step, it waits twice as long as before for its next try."""
        replica.has_failed, number = True, replica.number
        false_starts = 0 if replica.has_state else self._false_starts[number] + 1
        pause = min(2 ** max(false_starts - 1, 0) - 1, _LONGEST_PAUSE_SECONDS)
        self._false_starts[number], self._not_before[number] = (
            false_starts,
            time.monotonic() + pause,
        )
