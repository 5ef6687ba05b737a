"""The processes of replicas that live apart, so that the healthy ones can outlast a failure."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace

from torch.distributed import TCPStore

from monarch_slurm.actor import Extent, Future, HostMesh, ProcMesh
from monarch_slurm.actor.network import Hub, serve_store
from monarch_slurm.controller.diagnosis import is_node_innocent
from monarch_slurm.controller.timing import Clock
from monarch_slurm.recipe.parallel_dims import ParallelDims
from monarch_slurm.recovery import policy
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import events, replica_label
from monarch_slurm.worker.process import JoiningWorker
from monarch_slurm.worker.protocol import Assignment


@dataclass
class Replica:
    """One copy of the model, with its own processes and its own default process group."""

    number: int
    nodes: list[int]
    hosts: list[int]
    procs: ProcMesh
    assignment: Assignment
    store: TCPStore
    """For these processes alone. After an RCCL error torch sets a key in the store, outside any
    prefix, that tells every process which uses the store to dump its state and abort."""
    started_at: float
    joining_worker: JoiningWorker | None = None
    """Builds the model, if the replica was started while the others trained."""
    started: Future[None] | None = None
    has_state: bool = False
    has_failed: bool = False


class ReplicaPool:
    """Owns the replicas that train (`members`), and those that are getting ready to (`joining`)."""

    def __init__(self, hub: Hub, clock: Clock, procs_per_node: int, assignment: Assignment) -> None:
        """`assignment` is for the whole mesh, with no replica missing."""
        self.members: dict[int, Replica] = {}
        self.joining: dict[int, Replica] = {}
        self.longest_pause = 0.0
        self._hub, self._clock, self._assignment = hub, clock, assignment
        self._dims: ParallelDims = assignment.layout
        self._per_host = min(self._dims.per_replica, procs_per_node)
        self._per_node = procs_per_node // self._per_host
        self._false_starts: Counter[int] = Counter()
        self._not_before: dict[int, float] = {}

    def in_order(self) -> list[Replica]:
        return [self.members[number] for number in sorted(self.members)]

    def as_mesh(self) -> ProcMesh:
        procs = [proc for replica in self.in_order() for proc in replica.procs.proc_ids]
        extent = Extent(["hosts", "gpus"], [len(procs) // self._per_host, self._per_host])
        return ProcMesh(extent, procs)

    def healthy_count(self) -> int:
        """The number of members that hold the state and could train on."""
        return sum(r.has_state and self._is_alive(r) for r in self.members.values())

    def note_first_step(self, numbers: Sequence[int]) -> None:
        """These members have made a step together, so each holds the state."""
        for number in self.members.keys() & numbers:
            self.members[number].has_state = True

    def note_pause(self, seconds: float) -> None:
        self.longest_pause = max(self.longest_pause, seconds)

    def note_failure(self, number: int) -> None:
        """Mark a replica as failed. If it never made a step, its next start is put off."""
        replica = self.members.get(number) or self.joining[number]
        replica.has_failed = True
        self._false_starts[number] = 0 if replica.has_state else self._false_starts[number] + 1
        pause = policy.replica_backoff_seconds(self._false_starts[number])
        self._not_before[number] = self._clock.now() + pause

    def keep_only(self, nodes: Sequence[int], away: Set[int]) -> None:
        """Kill the replicas that have failed, are sent `away`, or are not on these nodes."""
        for replica in self._all():
            if not self._is_alive(replica) or replica.number in away or {*replica.nodes} - {*nodes}:
                self._dismiss(replica)

    def dismiss_all(self) -> list[Future[None]]:
        return [self._dismiss(replica) for replica in self._all()]

    def start_members(self, nodes: Sequence[int], away: Set[int]) -> None:
        """Start the replicas that are missing, for a generation that has not begun."""
        self.members |= {replica.number: replica for replica in self._start_missing(nodes, away)}

    def start_joining(
        self, nodes: Sequence[int], away: Set[int], stored: StoredRecipe, free_gpu_bytes: int | None
    ) -> None:
        """Start the replicas that are missing, while the others train."""
        for replica in self._start_missing(nodes, away):
            assignment = replace(replica.assignment, free_gpu_bytes=free_gpu_bytes)
            worker = replica.procs.spawn("recruit", JoiningWorker, stored, assignment)
            replica.joining_worker, replica.started = worker, worker.initialized
            self.joining[replica.number] = replica

    def ready_to_join(self) -> list[int]:
        return [
            number
            for number, replica in self.joining.items()
            if replica.started and replica.started.done() and not replica.started.exception()
        ]

    def admit_ready(self) -> None:
        for number in self.ready_to_join():
            replica = self.members[number] = self.joining.pop(number)
            assert replica.joining_worker
            replica.joining_worker.stop(timeout=None)

    def dismiss_failed_starts(self, timeout: float) -> Iterator[events.ReplicaNotStarted]:
        for number, replica in list(self.joining.items()):
            assert replica.started
            error = None
            if replica.started.done():
                if not (error := replica.started.exception()):
                    continue
            elif self._clock.now() - replica.started_at <= timeout:
                continue
            self.note_failure(number)
            self._dismiss(replica)
            node = replica.nodes[getattr(error, "rank", 0) // self._per_host]
            yield events.ReplicaNotStarted(
                replica=number,
                reason=str(error or f"it was not ready in {timeout:g} s"),
                node=None if error and is_node_innocent(error) else node,
            )

    def _all(self) -> list[Replica]:
        return [*self.members.values(), *self.joining.values()]

    def _is_alive(self, replica: Replica) -> bool:
        hosts = [self._hub.hosts.get(node) for node in replica.nodes]
        return not replica.has_failed and hosts == replica.hosts

    def _dismiss(self, replica: Replica) -> Future[None]:
        self.members.pop(replica.number, None)
        self.joining.pop(replica.number, None)
        return replica.procs.kill()

    def _start_missing(self, nodes: Sequence[int], away: Set[int]) -> Iterator[Replica]:
        """Replicas that share a node keep their places on it."""
        placed = self._all()
        if len(placed) == self._dims.replicate:
            return
        homes = {replica.number // self._per_node: replica.nodes for replica in placed}
        taken = {node for home in homes.values() for node in home}
        hosts, size = self._hub.hosts.copy(), self._dims.per_replica // self._per_host
        free = [node for node in nodes if node in hosts and node not in taken]
        for number in sorted({*range(self._dims.replicate)} - {r.number for r in placed} - away):
            if number // self._per_node not in homes and len(free) >= size:
                homes[number // self._per_node], free = free[:size], free[size:]
            home = homes.get(number // self._per_node, [])
            is_due = self._clock.now() >= self._not_before.get(number, 0)
            if home and is_due and hosts.keys() >= {*home}:
                yield self._start(number, home, [hosts[node] for node in home])

    def _start(self, number: int, nodes: list[int], hosts: list[int]) -> Replica:
        store = serve_store(address := self._hub.connection_info.address)
        assignment = replace(
            self._assignment,
            layout=replace(self._dims, replicate=1),
            first_rank=self._dims.ranks_of(number).start,
            store=(address, store.port),
        )
        mesh = HostMesh.from_ids(hosts)
        procs = mesh.spawn_procs({"gpus": self._per_host}, name=replica_label(number))
        return Replica(number, nodes, hosts, procs, assignment, store, self._clock.now())
