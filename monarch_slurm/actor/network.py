"""Joins hosts into one program. The main program is the hub; each other host is a spoke."""

import secrets
import threading
import time
from dataclasses import dataclass, field

from monarch_slurm.actor import messages, runtime
from monarch_slurm.actor.messages import MAIN_HOST, Message
from monarch_slurm.actor.proc_mesh import HostMesh
from monarch_slurm.actor.relay import ProcSettings
from monarch_slurm.actor.shape import Extent
from monarch_slurm.actor.signing import Signer
from monarch_slurm.actor.store import StoreLink, serve_store

# Silence is counted in beats, not on the clock, so a process that was itself paused blames nobody.
BEAT_SECONDS = 0.5


@dataclass(frozen=True)
class Invitation:
    """What a host needs in order to join. Whoever has the key can run code on every host."""

    address: str
    port: int
    key: str = field(repr=False)


class Hub:
    """Hosts the store, and declares a spoke lost when its heartbeats stop."""

    def __init__(self, address: str, spokes: int, heartbeat_timeout: float) -> None:
        self._store = serve_store(address)
        self.invitation = Invitation(address, self._store.port, secrets.token_hex(32))
        self.mesh = HostMesh(Extent(["hosts"], [spokes]), range(1, spokes + 1))
        self._spokes = spokes
        self._timeout = heartbeat_timeout
        self._runtime = runtime.current()
        self._missed_beats: dict[int, int] = {}
        self._departed: set[int] = set()
        signer = Signer(bytes.fromhex(self.invitation.key), MAIN_HOST)
        self._link = StoreLink(address, self._store.port, signer, MAIN_HOST, self._receive)
        assert self._runtime.relay
        self._runtime.relay.to_other_host = self._link.send
        self._link.start()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def missing(self) -> list[int]:
        """The ranks of the hosts that have yet to join."""
        return [rank for rank in range(self._spokes) if rank + 1 not in self._runtime.host_names]

    def host_names(self) -> list[str]:
        return [self._runtime.host_names[rank + 1] for rank in range(self._spokes)]

    def close(self, timeout: float = 3) -> None:
        """Dismiss the spokes, and wait a moment for them to say that their procs are gone."""
        for host in list(self._missed_beats):
            self._link.send(host, messages.Shutdown())
        deadline = time.monotonic() + timeout
        while self._missed_beats.keys() - self._departed and time.monotonic() < deadline:
            time.sleep(0.01)

    def _receive(self, sender: int, message: Message) -> None:
        if sender in self._runtime.lost_hosts:
            return
        self._missed_beats[sender] = 0
        match message:
            case messages.Heartbeat(host_name):
                self._runtime.host_names[sender] = host_name
            case messages.Shutdown():
                self._departed.add(sender)
            case _:
                self._runtime.send(message)

    def _beat(self) -> None:
        while True:
            for host in list(self._missed_beats):
                self._missed_beats[host] += 1
                if self._missed_beats[host] * BEAT_SECONDS > self._timeout:
                    self._lose(host)
                else:
                    self._link.send(host, messages.Heartbeat(self._runtime.host_name))
            time.sleep(BEAT_SECONDS)

    def _lose(self, host: int) -> None:
        name = self._runtime.host_names[host]
        news = messages.HostLost(host, f"{name} sent no heartbeat for {self._timeout:g} s")
        self._runtime.send(news)
        del self._missed_beats[host]
        for other in list(self._missed_beats):
            self._link.send(other, news)


class Spoke:
    """Makes this process the relay of the host of one rank in the hub's mesh."""

    def __init__(
        self, invitation: Invitation, rank: int, host_name: str, settings: ProcSettings
    ) -> None:
        host = rank + 1
        self._relay = runtime.become_host(host, host_name, settings)
        signer = Signer(bytes.fromhex(invitation.key), host)
        self._link = StoreLink(invitation.address, invitation.port, signer, host, self._receive)
        self._relay.to_other_host = self._link.send
        self._dismissed = threading.Event()
        self._missed_beats = 0
        self._link.start()

    def serve(self, heartbeat_timeout: float) -> bool:
        """Relay until dismissed (True) or the hub is lost (False), then kill the procs."""
        while (
            not self._link.broken.is_set()
            and self._missed_beats * BEAT_SECONDS <= heartbeat_timeout
        ):
            self._link.send(MAIN_HOST, messages.Heartbeat(self._relay.host_name))
            self._missed_beats += 1
            if self._dismissed.wait(BEAT_SECONDS):
                break
        self._relay.close()
        if self._dismissed.is_set():
            self._link.send(MAIN_HOST, messages.Shutdown())
            self._link.broken.wait(5)  # the hub closes the store once all have answered
        return self._dismissed.is_set()

    def _receive(self, sender: int, message: Message) -> None:
        if sender == MAIN_HOST:
            self._missed_beats = 0
        if isinstance(message, messages.Shutdown):
            self._dismissed.set()
        elif not isinstance(message, messages.Heartbeat):
            self._relay.handle(message)
