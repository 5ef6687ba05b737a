"""A relay's open calls. It sends on a host's answers together, and answers for the dead.

A host's relay: it starts and watches the host's procs, and carries their messages.
"""

import os
import pickle
import select
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from monarch_slurm.actor.failure import MeshFailure, SupervisionError
from monarch_slurm.actor.host.linux import describe_exit, oom_kills
from monarch_slurm.actor.host.output import WINDOW_SECONDS, Folder, format_ranks, print_lines
from monarch_slurm.actor.host.process import Child, ProcSettings
from monarch_slurm.actor.runtime import Runtime, current_runtime
from monarch_slurm.actor.supervision import STOP_SECONDS
from monarch_slurm.actor.transport import messages
from monarch_slurm.actor.transport.messages import (
    ERROR,
    LOST,
    MAIN_HOST,
    RELAY_PROC,
    SERVICE,
    STOP,
    VALUE,
    Address,
    Answer,
    Deliver,
    Message,
    Routed,
    Target,
)
from monarch_slurm.actor.transport.serialization import Payload, pack, unpack


@dataclass(slots=True)
class _Gather:
    actor: str
    waiting: dict[int, str]
    """The proc of each rank that has yet to answer."""
    together: bool
    fold: Payload | None
    answers: list[Answer] = field(default_factory=list)


class Gathers:
    def __init__(self, route: Callable[[Deliver], None]) -> None:
        self._route = route
        self._open: dict[Address, _Gather] = {}

    def open(
        self,
        reply: Address,
        actor: str,
        targets: list[Target],
        together: bool,
        fold: Payload | None = None,
    ) -> None:
        self._open[reply] = _Gather(actor, {rank: proc for proc, rank in targets}, together, fold)

    def add(self, reply: Address, answer: Answer) -> None:
        gather = self._open.get(reply)
        if gather is None or gather.waiting.pop(answer[0], None) is None:
            return
        gather.answers.append(answer)
        if not gather.waiting:
            del self._open[reply]
        if not gather.waiting or not gather.together or answer[1] == LOST:
            answers, gather.answers = gather.answers, []
            if gather.fold:
                answers = [_folded(gather.fold, sorted(answers))]
            self._route(Deliver(*reply, answers))

    def refuse(self, reply: Address, rank: int, why: str) -> None:
        self.add(reply, (rank, LOST, pack(SupervisionError(why))))

    def refuse_all(self, proc: str, actor: str | None, why: str) -> None:
        """The calls that wait for a proc, or for one actor in it."""
        for reply, gather in list(self._open.items()):
            if actor in (None, gather.actor):
                for rank in [rank for rank, name in gather.waiting.items() if name == proc]:
                    self.refuse(reply, rank, why)


def _folded(fold: Payload, answers: list[Answer]) -> Answer:
    """A loss or an error stands for them all."""
    if (worst := max(answers, key=lambda answer: answer[1]))[1] != VALUE:
        return worst
    try:
        values = {rank: unpack(value) for rank, _, value in answers}
        return worst[0], VALUE, pack(unpack(fold)(values))
    except Exception as error:
        return worst[0], ERROR, pack(error)


__uninterruptible__ = True  # stopping an actor never raises an exception in this module's code

_SPAWNS = (messages.StartProcs, messages.SpawnActors)
_AT_ONCE = int(socket.MSG_DONTWAIT)
_SILENCE_SECONDS = 5
"""How long past its time limit a stop waits for a process that is frozen or cannot be killed."""


@dataclass
class _Tenant:
    """An actor."""

    rank: int
    watch: Address
    failure: MeshFailure | None = None
    stop_timer: threading.Timer | None = None
    """Answers a request to stop, if the actor's process cannot."""
    last_heard: float = 0.0


@dataclass
class _Proc:
    name: str
    send: Callable[[Message], None]
    watch: Address
    child: Child | None = None
    tenants: dict[str, _Tenant] = field(default_factory=dict)
    spawned_on: set[int] = field(default_factory=set)
    stopping: bool = False
    last_words: str = ""
    earlier_oom_kills: int = field(default_factory=oom_kills)


class Relay:
    """Never unpickles a user's value, and never waits for a proc. Folds are of our own."""

    def __init__(self, here: Runtime, settings: ProcSettings) -> None:
        self.to_other_host: Callable[[int, Message], None] = lambda host, message: None
        self.output = Folder(
            print_lines
            if here.host == MAIN_HOST
            else lambda lines: self.handle(messages.Output(MAIN_HOST, lines))
        )
        self._here = here
        self.settings = settings
        self._lock = threading.RLock()
        self._procs = {RELAY_PROC: _Proc(RELAY_PROC, here.receive, (here.host, RELAY_PROC, 0))}
        self._by_descriptor: dict[int, Child] = {}
        self._deaths: dict[str, MeshFailure] = {}
        self._gathers = Gathers(self.handle)
        self._handlers: dict[type, Callable[[Any], None]] = {
            messages.Cast: self._cast,
            messages.Reply: lambda message: self._gathers.add(message.reply, message.answer),
            messages.Deliver: self._deliver,
            messages.StartProcs: self._start_procs,
            messages.KillProcs: self._kill_procs,
            messages.SpawnActors: self._spawn_actors,
            messages.ActorEnded: self._actor_ended,
            messages.StillStopping: self._note_still_stopping,
            messages.LastWords: self._note_last_words,
            messages.OwnerGone: lambda message: self._stop_orphans(message.owner),
            messages.Output: self._fold,
        }
        self._poll = select.epoll()
        self._closing = os.eventfd(0, os.EFD_CLOEXEC)
        self._poll.register(self._closing, select.EPOLLIN)
        threading.Thread(target=self._listen, name="relay", daemon=True).start()

    def handle(self, message: Routed) -> None:
        """Act on a message from a proc, from another host or from this process."""
        with self._lock:
            if isinstance(message, _SPAWNS) and message.watch[0] == self._here.host:
                self._procs[message.watch[1]].spawned_on.add(message.host)
            if message.host == self._here.host:
                self._handlers[type(message)](message)
            else:
                self.to_other_host(message.host, message)

    def lose_host(self, news: messages.HostLost) -> None:
        with self._lock:
            for proc in list(self._procs.values()):
                proc.send(news)
            self._stop_orphans((news.lost,))

    def children(self) -> dict[str, Child]:
        with self._lock:
            return {name: proc.child for name, proc in self._procs.items() if proc.child}

    def has_procs_ending(self) -> bool:
        with self._lock:
            return any(proc.stopping for proc in self._procs.values())

    def set_streaming(self, procs: set[str], streaming: bool, window: float | None) -> None:
        self.output.window = window or WINDOW_SECONDS
        for name, child in self.children().items():
            for tap in child.taps if name in procs else ():
                tap.streaming = streaming

    def close(self) -> None:
        """Kill all procs, and wait a moment for them to be gone."""
        with self._lock:
            for proc in self._procs.values():
                self._kill(proc)
        deadline = time.monotonic() + 5
        while self.children() and time.monotonic() < deadline:
            time.sleep(0.005)
        if not self.children():
            os.eventfd_write(self._closing, 1)
        self.output.flush()

    def _deliver(self, message: messages.Deliver) -> None:
        if proc := self._procs.get(message.proc):
            proc.send(message)

    def _fold(self, message: messages.Output) -> None:
        for line in message.lines:
            self.output.add(line)

    def _cast(self, cast: messages.Cast) -> None:
        actor, call = cast.actor, cast[4:]
        if cast.reply:
            self._gathers.open(cast.reply, actor, cast.targets, cast.gathered, cast.fold)
        for name, rank in cast.targets:
            proc = self._procs.get(name)
            tenant = proc.tenants.get(actor) if proc else None
            if proc and (not tenant.failure if tenant else actor == SERVICE):
                proc.send(messages.Invoke(rank, *call))
                if cast.method == STOP and actor == SERVICE:
                    self._kill_later(proc, cast.reply, rank)
                elif cast.method == STOP and (timeout := unpack(cast.payload)) is not None:
                    self._watch_stop(proc, actor, timeout + _SILENCE_SECONDS)
                continue
            if cast.reply:
                failure = tenant.failure if tenant else self._deaths.get(name)
                self._gathers.refuse(cast.reply, rank, self._explain(actor, failure))
            if cast.method == STOP and proc:
                proc.tenants.pop(actor, None)
            elif cast.method == STOP and actor == SERVICE:
                self._deaths.pop(name, None)

    def _explain(self, actor: str | None, failure: MeshFailure | None) -> str:
        if failure is None:
            return f"{actor or 'The process'} on {self._here.host_name} was stopped."
        who = format_ranks("rank", failure.ranks) + (
            f" of {failure.mesh_name}" if failure.mesh_name else ""
        )
        return f"The call cannot be answered by {who} on {failure.host}: {failure.reason}"

    def _tell(self, watch: Address, rank: int, failure: MeshFailure | None) -> None:
        if failure is None:
            answer = (rank, VALUE, b"")
        else:
            answer = (rank, LOST, pickle.dumps(replace(failure, ranks=(rank,))))
        self.handle(messages.Deliver(*watch, [answer]))

    def _spawn_actors(self, request: messages.SpawnActors) -> None:
        for name, rank in request.targets:
            if proc := self._procs.get(name):
                proc.tenants[request.actor] = _Tenant(rank, request.watch)
                proc.send(messages.Construct(rank, *request[3:]))
            else:
                self._tell(request.watch, rank, self._deaths.get(name))

    def _actor_ended(self, news: messages.ActorEnded) -> None:
        proc = self._procs[news.proc]
        if (tenant := proc.tenants.get(news.actor)) is None:
            return  # it was counted as stopped while its process was frozen
        if tenant.stop_timer:
            tenant.stop_timer.cancel()
        tenant.failure = news.failure
        if news.failure is None:
            del proc.tenants[news.actor]
        if news.failure or not _retires_with(proc, tenant):
            self._tell(tenant.watch, tenant.rank, news.failure)
        self._gathers.refuse_all(news.proc, news.actor, self._explain(news.actor, news.failure))

    def _note_still_stopping(self, news: messages.StillStopping) -> None:
        if tenant := self._procs[news.proc].tenants.get(news.actor):
            tenant.last_heard = time.monotonic()

    def _watch_stop(self, proc: _Proc, actor: str, patience: float) -> None:
        """Counts the actor as stopped once its process has been silent for `patience` seconds.

        The process is not killed, because it may hold other actors, and may yet come back.
        """
        tenant, child = proc.tenants[actor], proc.child
        if child is None:  # the actor is in this process
            return

        def check() -> None:
            if self._procs.get(proc.name) is not proc or proc.tenants.get(actor) is not tenant:
                return
            if (left := tenant.last_heard + patience - time.monotonic()) > 0:
                tenant.stop_timer = self._later(left, check)
            elif tenant.failure is None:
                words = (
                    f"{actor} counts as stopped: its process has not answered for {patience:g} s. "
                    "It is suspended, or native code holds the GIL."
                )
                self.output.add((child.label, 2, words, [child.rank]))
                proc.send(_request_to_stop(actor, timeout=0))
                self._actor_ended(messages.ActorEnded(self._here.host, proc.name, actor, None))

        tenant.stop_timer = self._later(patience, check)

    def _later(self, seconds: float, work: Callable[[], None]) -> threading.Timer:
        def locked() -> None:
            with self._lock:
                work()

        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), locked)
        timer.daemon = True
        timer.start()
        return timer

    def _note_last_words(self, message: messages.LastWords) -> None:
        self._procs[message.proc].last_words = message.reason

    def _stop_orphans(self, owner: tuple[object, ...]) -> None:
        """`owner` is the start of an address: a host, or a proc."""
        for proc in list(self._procs.values()):
            if proc.watch[: len(owner)] == owner:
                self._kill(proc)
            for actor, tenant in list(proc.tenants.items()):
                if tenant.watch[: len(owner)] == owner:
                    proc.send(_request_to_stop(actor, STOP_SECONDS))

    def _start_procs(self, request: messages.StartProcs) -> None:
        here = self._here
        for name, rank in request.targets:
            self._deaths.pop(name, None)
            try:
                child = self._start_child(request.label, rank)
            except OSError as error:
                reason = f"its process could not start: {error}"
                self._deaths[name] = MeshFailure("", (rank,), here.host_name, reason)
                self._tell(request.watch, rank, self._deaths[name])
                continue
            child.pipe.send(
                messages.Welcome(
                    here.host,
                    here.host_name,
                    name,
                    here.address,
                    here.key,
                    list(here.lost_hosts.values()),
                    self.settings.ignored_signals,
                    request.heritage,
                )
            )
            proc = self._procs[name] = _Proc(name, child.pipe.send, request.watch, child)
            self._by_descriptor[child.pipe.connection.fileno()] = child
            self._poll.register(child.pipe.connection, select.EPOLLIN)
            threading.Thread(target=self._await_exit, args=(proc, child), daemon=True).start()

    def _start_child(self, label: str, rank: int) -> Child:
        settings = self.settings
        child = (settings.warm_source and settings.warm_source()) or Child.fresh(settings)
        child.assign(label, rank, settings.log_path and settings.log_path(rank, label), self.output)
        return child

    def _kill_procs(self, request: messages.KillProcs) -> None:
        self._gathers.open(request.reply, SERVICE, request.targets, together=True)
        for name, rank in request.targets:
            if proc := self._procs.get(name):
                self._kill(proc)
            else:
                self._deaths.pop(name, None)
                self._gathers.add(request.reply, (rank, VALUE, b""))

    def _kill(self, proc: _Proc) -> None:
        if proc.child:
            proc.stopping = True
            proc.child.kill()

    def _kill_later(self, proc: _Proc, reply: Address | None, rank: int) -> None:
        assert proc.child
        proc.stopping = True
        child = proc.child

        def kill() -> None:
            if self._procs.get(proc.name) is proc:
                words = f"did not stop in {STOP_SECONDS} s, and is killed"
                self.output.add((child.label, 2, words, [child.rank]))
                child.kill()
                self._later(_SILENCE_SECONDS, give_up)

        def give_up() -> None:
            if self._procs.get(proc.name) is proc and reply:
                words = "has outlived SIGKILL, so it is stuck in the kernel; it counts as stopped"
                self.output.add((child.label, 2, words, [child.rank]))
                self._gathers.add(reply, (rank, VALUE, b""))

        self._later(STOP_SECONDS, kill)

    def _listen(self) -> None:
        while True:
            for descriptor, _ in self._poll.poll():
                if descriptor == self._closing:
                    os.close(self._closing)
                    self._poll.close()
                    return
                with self._lock:
                    if child := self._by_descriptor.get(descriptor):
                        self._read(child)

    def _read(self, child: Child) -> bool:
        """Handle what the child has sent. False when there is no more for now."""
        try:
            for message in child.pipe.receive(_AT_ONCE):
                self.handle(message)  # type: ignore[arg-type]
        except BlockingIOError:
            return False
        except Exception as error:
            if not isinstance(error, EOFError):  # its messages are lost, so its callers must know
                traceback.print_exc()
                child.kill()
            self._hang_up(child)
            return False
        return True

    def _hang_up(self, child: Child) -> None:
        if self._by_descriptor.pop(child.pipe.connection.fileno(), None):
            self._poll.unregister(child.pipe.connection)

    def _await_exit(self, proc: _Proc, child: Child) -> None:
        returncode = child.wait()
        if self._here.host != MAIN_HOST:
            self.output.flush()  # ahead of the news, after which the hub may close
        with self._lock:
            while child.pipe.connection.fileno() in self._by_descriptor and self._read(child):
                pass
            self._hang_up(child)
            del self._procs[proc.name]
            child.close()
            death = None
            if not proc.stopping:
                reason = f"process {child.process.pid} {describe_exit(returncode)}"
                is_oom = returncode == -signal.SIGKILL and oom_kills() > proc.earlier_oom_kills
                if is_oom:
                    reason += " from the kernel's OOM killer"
                reason += f". {proc.last_words}" if proc.last_words else ""
                death = self._deaths[proc.name] = MeshFailure(
                    "",
                    (child.rank,),
                    self._here.host_name,
                    reason,
                    exit_status=returncode,
                    oom_killed=is_oom,
                )
                self._tell(proc.watch, child.rank, death)
            # Owners hear first, so that a caller who then respawns finds the loss recorded.
            for tenant in proc.tenants.values():
                if death or not _retires_with(proc, tenant):
                    self._tell(tenant.watch, tenant.rank, death)
            self._gathers.refuse_all(proc.name, None, self._explain(None, death))
            for host in proc.spawned_on:
                self.handle(messages.OwnerGone(host, (self._here.host, proc.name)))


def current_relay() -> Relay:
    """Returns the relay that runs in this process. Raises RuntimeError in a proc."""
    if (relay := current_runtime().relay) is None:
        raise RuntimeError("This process is a proc. Use run_on_host to reach its relay.")
    return relay


def _request_to_stop(actor: str, timeout: float) -> messages.Invoke:
    return messages.Invoke(0, actor, STOP, False, pack(timeout), ([], []), None)


def _retires_with(proc: _Proc, tenant: _Tenant) -> bool:
    """Whether the actor's owner knows of its end, from having stopped the proc."""
    return proc.stopping and tenant.watch[:2] == proc.watch[:2]
