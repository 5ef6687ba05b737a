"""Joins nodes into one program: the controller is the hub, and each node's relay is a spoke.

A node that was lost joins again under a new host id, so none of its old messages get through. This
module imports torch, for its TCP store.
"""

import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from monarch_slurm.actor.host.process import ProcSettings
from monarch_slurm.actor.host.relay import become_host
from monarch_slurm.actor.proc_mesh import HostMesh, all_hosts
from monarch_slurm.actor.runtime import current_runtime
from monarch_slurm.actor.shape import IntRanges
from monarch_slurm.actor.transport import messages
from monarch_slurm.actor.transport.messages import MAIN_HOST, Message
from monarch_slurm.actor.transport.store import StoreLink, serve_store
from monarch_slurm.actor.transport.tcp import ConnectionInfo

__all__ = ["Hub", "NodeNews", "Spoke", "serve_store"]

# Timeouts count missed beats, not seconds, so a process that was suspended declares no peer lost.
_BEAT_SECONDS = 0.5
_BEATS_PER_SECOND = 512
_OVERDUE_BEATS = 3


def beat_seconds(nodes: int, timeout: float) -> float:
    """Returns the time between heartbeats. It grows with the node count to limit the hub's load."""
    return max(_BEAT_SECONDS, min(nodes / _BEATS_PER_SECOND, timeout / 5))


@dataclass(frozen=True)
class NodeNews:
    """Says that a node has joined the hub, or was lost."""

    node: int
    name: str
    loss: str | None
    """Why it was lost, or None if it has joined."""


class Hub:
    """Hosts the store, and declares a spoke lost when its heartbeats stop.

    Messages that are sent within `with hub.batch():` go out as one frame for each host.
    """

    def __init__(self, address: str, host_name: str, nodes: int, heartbeat_timeout: float) -> None:
        key = secrets.token_bytes(32)
        self.relay = become_host(MAIN_HOST, host_name, address, key, ProcSettings())
        self.store = serve_store(address)
        self.connection_info = ConnectionInfo(address, self.store.port, key.hex())
        self.news: deque[NodeNews] = deque()
        self.names: dict[int, str] = {}
        self.hosts: dict[int, int] = {}
        """The host id of each node that is present."""
        self._beat_until = math.inf
        self._runtime = current_runtime()
        self._runtime.hosts = range(1, nodes + 1)
        self._nodes = nodes
        self._timeout = heartbeat_timeout
        self._beat_seconds = beat_seconds(nodes, heartbeat_timeout)
        self._lock = threading.Lock()
        self._missed_beats: dict[int, int] = {}
        self._departed: set[int] = set()
        self._link = StoreLink(
            self.connection_info, MAIN_HOST, address, self._runtime.lost_hosts, self._receive
        )
        self.batch, self.flush_output = self._link.batch, self.relay.flush_output
        self.relay.to_other_host = self._link.send
        self._link.start()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def beat_for(self, seconds: float) -> None:
        """Sends heartbeats for only `seconds` more, so that spokes notice if the caller hangs."""
        self._beat_until = time.monotonic() + seconds

    def send_output_to(self, write: Callable[[list[messages.OutputLine]], None]) -> None:
        """Passes what all procs print to `write`, in place of printing it."""
        self.relay.output.emit = write

    def add_output(self, label: str, text: str) -> None:
        """Adds a line of the caller's own to what the procs print on stderr."""
        self.relay.output.add((label, 2, text, []))

    def missing(self) -> list[int]:
        return [node for node in range(self._nodes) if node not in self.hosts]

    def never_joined(self) -> set[int]:
        return set(range(self._nodes)) - self.names.keys()

    def overdue(self) -> set[int]:
        """Returns the nodes that are present, but have missed a few heartbeats."""
        missed, hosts = self._missed_beats.copy(), self.hosts.copy()
        return {node for node, host in hosts.items() if missed.get(host, 0) > _OVERDUE_BEATS}

    def use(self, nodes: Iterable[int]) -> HostMesh:
        """Makes these nodes the program's `all_hosts()`. Raises KeyError if one is not present."""
        self._runtime.hosts = IntRanges(self.hosts[node] for node in nodes)
        return all_hosts()

    def close(self, timeout: float = 3) -> None:
        """Shuts the spokes down, and waits up to `timeout` to hear that their procs are gone."""
        for host in list(self._missed_beats):
            self._link.send(host, messages.Shutdown())
        deadline = time.monotonic() + timeout
        while self._missed_beats.keys() - self._departed and time.monotonic() < deadline:
            time.sleep(0.01)
        self.flush_output()

    def _receive(self, sender: int, message: Message) -> None:
        with self._lock:
            if sender in self._runtime.lost_hosts:
                return
            if isinstance(message, messages.Heartbeat) and sender not in self._missed_beats:
                self._admit(sender, message.host_name)
            self._missed_beats[sender] = 0
        if isinstance(message, messages.Shutdown):
            self._departed.add(sender)
        elif not isinstance(message, messages.Heartbeat):
            self.relay.handle(message)  # type: ignore[arg-type]

    def _admit(self, host: int, name: str) -> None:
        node = (host - 1) % self._nodes
        if node in self.hosts:
            self._lose([node], "it lost touch with the controller")
        self.names[node], self.hosts[node] = name, host
        self.news.append(NodeNews(node, name, None))

    def _beat(self) -> None:
        while True:
            with self._lock:
                for host in self.hosts.values():
                    self._missed_beats[host] += 1
                most = self._timeout / self._beat_seconds
                silent = [n for n, host in self.hosts.items() if self._missed_beats[host] > most]
                if silent:
                    self._lose(silent, f"it sent no heartbeat for {self._timeout:g} s")
                hosts = [*self.hosts.values()] if time.monotonic() < self._beat_until else []
            beat = messages.Heartbeat(self._runtime.host_name)
            for host in hosts:
                self._link.send(host, beat)
            time.sleep(self._beat_seconds)

    def _lose(self, nodes: list[int], reason: str) -> None:
        """Announces lost nodes in one batch, since a failed switch cuts off many at once."""
        losses = [messages.HostLost(self.hosts.pop(n), self.names[n], reason) for n in nodes]
        self.news.extend(NodeNews(node, self.names[node], reason) for node in nodes)
        with self._link.batch():
            for other in self.hosts.values():
                for loss in losses:
                    self._link.send(other, loss)
        for loss in losses:
            del self._missed_beats[loss.lost]
            self.relay.lose_host(loss)
            self._link.blobs.forget_host(loss.lost)


class Spoke:
    """Makes this process a node's relay, and connects it to the hub.

    `index` is `node + nodes * rejoins`, so that a node has a new host id each time it joins.
    """

    def __init__(
        self, hub: ConnectionInfo, index: int, name: str, address: str, settings: ProcSettings
    ) -> None:
        host = index + 1
        self._relay = become_host(host, name, address, bytes.fromhex(hub.key), settings)
        self._runtime = current_runtime()
        self._link = StoreLink(hub, host, address, self._runtime.lost_hosts, self._receive)
        self._relay.to_other_host = self._link.send
        self._dismissed = threading.Event()
        self._missed_beats = 0
        self._has_heard = self._is_over = False
        self._link.send(MAIN_HOST, messages.Heartbeat(name))
        self._link.start()

    @property
    def hears_hub(self) -> bool:
        is_recent = self._has_heard and self._missed_beats <= _OVERDUE_BEATS
        return is_recent and not self._link.broken.is_set()

    def serve(self, heartbeat_timeout: float, nodes: int = 1) -> bool:
        """Relays until shutdown (returns True) or loss of the hub (False), then kills the procs."""
        pause = beat_seconds(nodes, heartbeat_timeout)
        while not self._link.broken.is_set() and self._missed_beats * pause <= heartbeat_timeout:
            self._link.send(MAIN_HOST, messages.Heartbeat(self._runtime.host_name))
            self._missed_beats += 1
            if self._dismissed.wait(pause):
                break
        self._is_over = True
        self._relay.close()
        if self._dismissed.is_set():
            self._link.send(MAIN_HOST, messages.Shutdown())
            self._link.broken.wait(5)  # the hub closes the store once all have answered
        self._link.close()
        for host in list(self._link.peers):  # ends the calls that this process is waiting for
            self._runtime.lose_host(messages.HostLost(host, "", "this host has left the network"))
        return self._dismissed.is_set()

    def _receive(self, sender: int, message: Message) -> None:
        if self._is_over:
            return
        if sender == MAIN_HOST:
            self._missed_beats, self._has_heard = 0, True
        match message:
            case messages.Shutdown():
                self._dismissed.set()
            case messages.HostLost():
                self._relay.lose_host(message)
                self._link.blobs.forget_host(message.lost)
            case messages.Heartbeat():
                pass
            case _ if sender not in self._runtime.lost_hosts:
                self._relay.handle(message)  # type: ignore[arg-type]
