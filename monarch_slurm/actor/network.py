"""Joins hosts into one program. One process is the hub; each other host is a spoke."""

import secrets
import threading
import time

from monarch_slurm.actor import messages, runtime
from monarch_slurm.actor.child import ProcSettings
from monarch_slurm.actor.doorway import Invitation
from monarch_slurm.actor.host_mesh import all_hosts
from monarch_slurm.actor.hosting import become_host
from monarch_slurm.actor.messages import MAIN_HOST, Message
from monarch_slurm.actor.store import StoreLink, serve_store

# Silence is counted in beats, not on the clock, so a process that was itself paused blames nobody.
BEAT_SECONDS = 0.5


class Hub:
    """Hosts the store, and declares a spoke lost when its heartbeats stop."""

    def __init__(self, address: str, host_name: str, spokes: int, heartbeat_timeout: float) -> None:
        key = secrets.token_bytes(32)
        self.relay = become_host(MAIN_HOST, host_name, address, key, ProcSettings())
        self.store = serve_store(address)
        self.invitation = Invitation(address, self.store.port, key.hex())
        self._runtime = runtime.current()
        self._runtime.hosts = range(1, spokes + 1)
        self.mesh = all_hosts()
        self._timeout = heartbeat_timeout
        self._names: dict[int, str] = {}
        self._missed_beats: dict[int, int] = {}
        self._departed: set[int] = set()
        self._link = StoreLink(self.invitation, self._receive)
        self.relay.to_other_host = self._link.send
        self._link.start()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def missing(self) -> list[int]:
        """The ranks of the hosts that have yet to join."""
        return [host - 1 for host in self._runtime.hosts if host not in self._names]

    def host_names(self) -> list[str]:
        return [self._names[host] for host in self._runtime.hosts]

    def losses(self) -> list[messages.HostLost]:
        return list(self._runtime.lost_hosts.values())

    def close(self, timeout: float = 3) -> None:
        """Dismiss the spokes, and wait a moment for them to say that their procs are gone."""
        for host in list(self._missed_beats):
            self._link.send(host, messages.Shutdown())
        deadline = time.monotonic() + timeout
        while self._missed_beats.keys() - self._departed and time.monotonic() < deadline:
            time.sleep(0.01)
        self.relay.output.flush()

    def _receive(self, sender: int, message: Message) -> None:
        if sender in self._runtime.lost_hosts:
            return
        self._missed_beats[sender] = 0
        match message:
            case messages.Heartbeat(host_name):
                self._names[sender] = host_name
            case messages.Shutdown():
                self._departed.add(sender)
            case _:
                self.relay.handle(message)  # type: ignore[arg-type]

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
        reason = f"it sent no heartbeat for {self._timeout:g} s"
        news = messages.HostLost(host, self._names[host], reason)
        for other in list(self._missed_beats.keys() - {host}):
            self._link.send(other, news)
        self.relay.lose_host(news)
        self._link.blobs.forget_host(host)
        del self._missed_beats[host]


class Spoke:
    """Makes this process the relay of the host of one rank in the hub's mesh."""

    def __init__(
        self, invitation: Invitation, rank: int, name: str, address: str, settings: ProcSettings
    ) -> None:
        self._relay = become_host(rank + 1, name, address, bytes.fromhex(invitation.key), settings)
        self._runtime = runtime.current()
        self._link = StoreLink(invitation, self._receive)
        self._relay.to_other_host = self._link.send
        self._dismissed = threading.Event()
        self._missed_beats = 0
        self._link.send(MAIN_HOST, messages.Heartbeat(name))
        self._link.start()

    def serve(self, heartbeat_timeout: float) -> bool:
        """Relay until dismissed (True) or the hub is lost (False), then kill the procs."""
        while (
            not self._link.broken.is_set()
            and self._missed_beats * BEAT_SECONDS <= heartbeat_timeout
        ):
            self._link.send(MAIN_HOST, messages.Heartbeat(self._runtime.host_name))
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
