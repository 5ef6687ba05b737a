"""The workers' processes, and the controller's only way to reach them and the agents."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from monarch_slurm import actor
from monarch_slurm.actor import Future, HostMesh, MeshFailure, Port, PortReceiver, ProcId, ProcMesh
from monarch_slurm.actor.debugging import collect_stacks, describe_stacks
from monarch_slurm.actor.host import current_relay
from monarch_slurm.actor.network import Hub
from monarch_slurm.controller.replica_pool import ReplicaPool
from monarch_slurm.controller.timing import Clock

R = TypeVar("R")


class AbandonedError(Exception):
    """Ends the thread of a generation that the controller has given up."""


class WorkerPool:
    """Owns every worker process. One generation at a time may start any.

    Processes can outlast their generation: healthy replicas train on in the next, and the built-in
    trainer's are killed in the same message that starts their successors.
    """

    def __init__(self, hub: Hub, clock: Clock) -> None:
        self.hub = hub
        self.replicas: ReplicaPool | None = None
        self.free_gpu_bytes: int | None = None
        """The least free memory that a worker of the first generation found on its GPU."""
        self._clock = clock
        self._procs: ProcMesh | None = None
        self._owner: int | None = None
        self._lock = threading.Lock()

    def lend_to(self, generation: int | None) -> None:
        """Let this generation start processes. Once this returns, no earlier one can."""
        with self._lock:
            self._owner = generation

    def require_owner(self, generation: int) -> None:
        if generation != self._owner:
            raise AbandonedError

    @contextlib.contextmanager
    def held_by(self, generation: int) -> Iterator[None]:
        """Keep the pool with this generation while it starts processes or actors."""
        with self._lock:
            self.require_owner(generation)
            yield

    def wait_for_hosts(self, generation: int, nodes: Sequence[int]) -> HostMesh:
        """Wait until these nodes' agents have joined, and make them the hosts in use."""
        while True:
            with self.held_by(generation), contextlib.suppress(KeyError):
                return self.hub.use(dict.fromkeys(nodes))
            self._clock.sleep(0.02)

    def spawn(
        self, generation: int, hosts: HostMesh, per_host: dict[str, int], label: str
    ) -> ProcMesh:
        """Replace the last generation's processes. Each new one waits for its node's to be gone."""
        with self.held_by(generation):
            if self._procs:
                self._procs.kill()
            self._procs = hosts.spawn_procs(per_host, name=label)
            return self._procs

    def replace_replicas(self, replicas: ReplicaPool) -> ReplicaPool:
        """Kill the replicas that there are, and own these instead."""
        if self.replicas:
            self.replicas.dismiss_all()
        self.replicas = replicas
        return replicas

    def note_free_gpu_bytes(self, size: int) -> None:
        self.free_gpu_bytes = self.free_gpu_bytes or size

    def kill_all(self, timeout: float) -> list[int]:
        """Kill every worker. Return the nodes on which some are still alive after the timeout."""
        killed = [self._procs.kill()] if self._procs else []
        killed += self.replicas.dismiss_all() if self.replicas else []
        self._procs = self.replicas = None
        if self.wait_for_all(killed, timeout):
            return []
        hosts = self.hub.hosts.copy()
        counts = self.ask_agents(hosts.values(), _count_procs)
        self.wait_for_all(counts.values(), 1)
        stuck = {h for h, n in counts.items() if n.done() and not n.exception() and n.get()}
        return [node for node, host in hosts.items() if host in stuck]

    def wait_for_all(self, futures: Iterable[Future[Any]], timeout: float) -> bool:
        deadline = self._clock.now() + timeout
        return all(future.wait(max(deadline - self._clock.now(), 0)) for future in futures)

    # The actor layer's calls go through the methods below, which tests replace.

    def on_failure(self, hook: Callable[[MeshFailure], None]) -> None:
        actor.unhandled_fault_hook = hook  # type: ignore[assignment]

    def ask_agents(
        self, hosts: Iterable[int], function: Callable[..., R], *args: Any
    ) -> dict[int, Future[R]]:
        return actor.run_on_hosts(hosts, function, *args)

    def tell_agents(self, hosts: Iterable[int], function: Callable[..., Any], *args: Any) -> None:
        actor.broadcast_to_hosts(hosts, function, *args)

    def ask_worker(self, proc: ProcId, function: Callable[..., R], *args: Any) -> Future[R]:
        return actor.run_on_proc(proc, function, *args)

    def call_reduced(self, endpoint: Any, reduce: Callable[..., R], *args: Any) -> Future[list[R]]:
        return actor.call_reduced(endpoint, reduce, *args)

    def open_channel(self) -> tuple[Port[Any], PortReceiver[Any]]:
        return actor.Channel[Any].open()

    def describe_stacks(self) -> str:
        return describe_stacks(collect_stacks(actor.current_runtime().hosts))


def _count_procs() -> int:
    return len(current_relay().children())
