"""A host's relay, which starts and watches the host's procs, and carries their messages."""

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
from monarch_slurm.actor.host.linux import allow_many_descriptors, describe_exit, oom_kills
from monarch_slurm.actor.host.output import WINDOW_SECONDS, LineFolder, format_ranks, print_lines
from monarch_slurm.actor.host.process import Child, ProcSettings
from monarch_slurm.actor.local_actors import LocalActors
from monarch_slurm.actor.runtime import Runtime, current_runtime, install_runtime
from monarch_slurm.actor.supervision import STOP_SECONDS
from monarch_slurm.actor.transport import messages
from monarch_slurm.actor.transport.messages import Address, Answer, Message, Routed, Target
from monarch_slurm.actor.transport.serialization import Payload, pack, unpack

__uninterruptible__ = True  # stopping an actor never raises an exception in this module's code

_SPAWNS = (messages.StartProcs, messages.SpawnActors)
_NONBLOCKING = int(socket.MSG_DONTWAIT)
_SILENCE_SECONDS = 5
"""How long past its time limit a stop waits for a process that is frozen or cannot be killed."""


class _OpenCall:
    def __init__(
        self, actor: str, targets: list[Target], together: bool = True, fold: Payload | None = None
    ) -> None:
        self.actor, self.together, self.fold = actor, together, fold
        self.waiting = {rank: proc for proc, rank in targets}
        """For each rank that has yet to answer, the name of its proc."""
        self.answers: list[Answer] = []


class OpenCalls:
    """Gathers this host's answers to each call, and sends an error for each actor that died."""

    def __init__(self, route: Callable[[messages.Deliver], None]) -> None:
        self._route = route
        self._open: dict[Address, _OpenCall] = {}

    def open(self, reply: Address, call: _OpenCall) -> None:
        self._open[reply] = call

    def add(self, reply: Address, answer: Answer) -> None:
        call = self._open.get(reply)
        if call is None or call.waiting.pop(answer[0], None) is None:
            return
        call.answers.append(answer)
        if not call.waiting:
            del self._open[reply]
        if not call.waiting or not call.together or answer[1] == messages.LOST:
            answers, call.answers = call.answers, []
            if call.fold:
                answers = [_folded(call.fold, sorted(answers))]
            self._route(messages.Deliver(*reply, answers))

    def refuse(self, reply: Address, rank: int, why: str) -> None:
        self.add(reply, (rank, messages.LOST, pack(SupervisionError(why))))

    def refuse_all(self, proc: str, actor: str | None, why: str) -> None:
        """Fails the calls that wait for a proc, or for one actor in it."""
        for reply, call in list(self._open.items()):
            if actor in (None, call.actor):
                for rank in [rank for rank, name in call.waiting.items() if name == proc]:
                    self.refuse(reply, rank, why)


def _folded(fold: Payload, answers: list[Answer]) -> Answer:
    """Reduces a host's answers to one. If any is a loss or an error, that is the result."""
    worst = max(answers, key=lambda answer: answer[1])
    if worst[1] != messages.VALUE:
        return worst
    try:
        values = {rank: unpack(value) for rank, _, value in answers}
        return worst[0], messages.VALUE, pack(unpack(fold)(values))
    except Exception as error:
        return worst[0], messages.ERROR, pack(error)


@dataclass
class _HostedActor:
    """The relay's record of an actor."""

    rank: int
    watch: Address
    failure: MeshFailure | None = None
    stop_timer: threading.Timer | None = None
    """Answers a request to stop if the actor's process cannot."""
    last_heard: float = 0.0


@dataclass
class _Proc:
    name: str
    send: Callable[[Message], None]
    watch: Address
    child: Child | None = None
    actors: dict[str, _HostedActor] = field(default_factory=dict)
    spawned_on: set[int] = field(default_factory=set)
    stopping: bool = False
    exit_reason: str = ""
    earlier_oom_kills: int = field(default_factory=oom_kills)


class Relay:
    """Routes a host's messages. It never waits for a proc, nor unpickles a user's value.

    The exception is `call_reduced`, for which it unpickles the replies and the reducing function.
    """

    def __init__(
        self, runtime: Runtime, receive: Callable[[Message], None], settings: ProcSettings
    ) -> None:
        self.to_other_host: Callable[[int, Message], None] = lambda host, message: None
        self.output = LineFolder(
            print_lines
            if runtime.host == messages.MAIN_HOST
            else lambda lines: self.handle(messages.Output(messages.MAIN_HOST, lines))
        )
        self._runtime = runtime
        self.settings = settings
        self._lock = threading.RLock()
        own = _Proc(messages.RELAY_PROC, receive, (runtime.host, messages.RELAY_PROC, 0))
        self._procs = {own.name: own}
        self._by_descriptor: dict[int, Child] = {}
        self._deaths: dict[str, MeshFailure] = {}
        self._open_calls = OpenCalls(self.handle)
        self._handlers: dict[type, Callable[[Any], None]] = {
            messages.Cast: self._cast,
            messages.Reply: lambda message: self._open_calls.add(message.reply, message.answer),
            messages.Deliver: self._deliver,
            messages.StartProcs: self._start_procs,
            messages.KillProcs: self._kill_procs,
            messages.SpawnActors: self._spawn_actors,
            messages.ActorEnded: self._actor_ended,
            messages.StillStopping: self._note_still_stopping,
            messages.ExitReason: self._note_exit_reason,
            messages.OwnerGone: lambda message: self._stop_orphans(message.owner),
            messages.Output: self._add_output,
        }
        self._poll = select.epoll()
        self._closing = os.eventfd(0, os.EFD_CLOEXEC)
        self._poll.register(self._closing, select.EPOLLIN)
        threading.Thread(target=self._listen, name="relay", daemon=True).start()

    def handle(self, message: Routed) -> None:
        """Acts on a message from a proc, from another host or from this process."""
        with self._lock:
            if isinstance(message, _SPAWNS) and message.watch[0] == self._runtime.host:
                self._procs[message.watch[1]].spawned_on.add(message.host)
            if message.host == self._runtime.host:
                self._handlers[type(message)](message)
            else:
                self.to_other_host(message.host, message)

    def lose_host(self, news: messages.HostLost) -> None:
        with self._lock:
            for proc in list(self._procs.values()):
                proc.send(news)
            self._stop_orphans((news.lost,))

    def children(self) -> dict[str, Child]:
        """Returns the host's running procs, by name."""
        with self._lock:
            return {name: proc.child for name, proc in self._procs.items() if proc.child}

    def has_procs_ending(self) -> bool:
        """Returns whether a proc was told to stop or was killed, and has not yet exited."""
        with self._lock:
            return any(proc.stopping for proc in self._procs.values())

    def flush_output(self) -> None:
        self.output.flush()

    def set_streaming(self, procs: set[str], streaming: bool, window: float | None) -> None:
        self.output.window = window or WINDOW_SECONDS
        for name, child in self.children().items():
            for reader in child.readers if name in procs else ():
                reader.streaming = streaming

    def close(self) -> None:
        """Kills all procs, and waits a moment for them to be gone."""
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

    def _add_output(self, message: messages.Output) -> None:
        for line in message.lines:
            self.output.add(line)

    def _cast(self, cast: messages.Cast) -> None:
        actor, call = cast.actor, cast[4:]
        if cast.reply:
            opened = _OpenCall(actor, cast.targets, cast.gathered, cast.fold)
            self._open_calls.open(cast.reply, opened)
        for name, rank in cast.targets:
            proc = self._procs.get(name)
            hosted = proc.actors.get(actor) if proc else None
            is_alive = hosted.failure is None if hosted else actor == messages.SERVICE
            if proc and is_alive:
                proc.send(messages.Invoke(rank, *call))
                if cast.method == messages.STOP and actor == messages.SERVICE:
                    self._kill_later(proc, cast.reply, rank)
                elif cast.method == messages.STOP and (timeout := unpack(cast.payload)) is not None:
                    self._watch_stop(proc, actor, timeout + _SILENCE_SECONDS)
                continue
            if cast.reply:
                failure = hosted.failure if hosted else self._deaths.get(name)
                self._open_calls.refuse(cast.reply, rank, self._explain(actor, failure))
            if cast.method == messages.STOP and proc:
                proc.actors.pop(actor, None)
            elif cast.method == messages.STOP and actor == messages.SERVICE:
                self._deaths.pop(name, None)

    def _explain(self, actor: str | None, failure: MeshFailure | None) -> str:
        if failure is None:
            return f"{actor or 'The process'} on {self._runtime.host_name} was stopped."
        who = format_ranks("rank", failure.ranks)
        if failure.mesh_name:
            who += f" of {failure.mesh_name}"
        return f"The call cannot be answered by {who} on {failure.host}: {failure.reason}"

    def _notify_owner(self, watch: Address, rank: int, failure: MeshFailure | None) -> None:
        if failure is None:
            answer = (rank, messages.VALUE, b"")
        else:
            answer = (rank, messages.LOST, pickle.dumps(replace(failure, ranks=(rank,))))
        self.handle(messages.Deliver(*watch, [answer]))

    def _spawn_actors(self, request: messages.SpawnActors) -> None:
        for name, rank in request.targets:
            if proc := self._procs.get(name):
                proc.actors[request.actor] = _HostedActor(rank, request.watch)
                proc.send(messages.Construct(rank, *request[3:]))
            else:
                self._notify_owner(request.watch, rank, self._deaths.get(name))

    def _actor_ended(self, news: messages.ActorEnded) -> None:
        proc = self._procs[news.proc]
        if (hosted := proc.actors.get(news.actor)) is None:
            return  # The actor was already counted as stopped, while its process was frozen.
        if hosted.stop_timer:
            hosted.stop_timer.cancel()
        hosted.failure = news.failure
        if news.failure is None:
            del proc.actors[news.actor]
        if news.failure or not _owner_stopped_proc(proc, hosted):
            self._notify_owner(hosted.watch, hosted.rank, news.failure)
        self._open_calls.refuse_all(news.proc, news.actor, self._explain(news.actor, news.failure))

    def _note_still_stopping(self, news: messages.StillStopping) -> None:
        if hosted := self._procs[news.proc].actors.get(news.actor):
            hosted.last_heard = time.monotonic()

    def _watch_stop(self, proc: _Proc, actor: str, patience: float) -> None:
        """Counts the actor as stopped once its process has been silent for `patience` seconds.

        The process is not killed, because it may hold other actors, and may yet come back.
        """
        hosted, child = proc.actors[actor], proc.child
        if child is None:  # the actor is in this process
            return

        def check() -> None:
            if self._procs.get(proc.name) is not proc or proc.actors.get(actor) is not hosted:
                return
            if (left := hosted.last_heard + patience - time.monotonic()) > 0:
                hosted.stop_timer = self._later(left, check)
            elif hosted.failure is None:
                text = (
                    f"{actor} counts as stopped: its process has not answered for {patience:g} s. "
                    "It is suspended, or native code holds the GIL."
                )
                self.output.add((child.label, 2, text, [child.rank]))
                proc.send(_request_to_stop(actor, timeout=0))
                self._actor_ended(messages.ActorEnded(self._runtime.host, proc.name, actor, None))

        hosted.stop_timer = self._later(patience, check)

    def _later(self, seconds: float, work: Callable[[], None]) -> threading.Timer:
        def locked() -> None:
            with self._lock:
                work()

        timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), locked)
        timer.daemon = True
        timer.start()
        return timer

    def _note_exit_reason(self, message: messages.ExitReason) -> None:
        self._procs[message.proc].exit_reason = message.reason

    def _stop_orphans(self, owner: tuple[object, ...]) -> None:
        """Ends what a lost owner had spawned here. `owner` is `(host,)` or `(host, proc)`."""
        for proc in list(self._procs.values()):
            if proc.watch[: len(owner)] == owner:
                self._kill(proc)
            for actor, hosted in list(proc.actors.items()):
                if hosted.watch[: len(owner)] == owner:
                    proc.send(_request_to_stop(actor, STOP_SECONDS))

    def _start_procs(self, request: messages.StartProcs) -> None:
        runtime = self._runtime
        for name, rank in request.targets:
            self._deaths.pop(name, None)
            try:
                child = self._start_child(request.label, rank)
            except OSError as error:
                reason = f"its process could not start: {error}"
                self._deaths[name] = MeshFailure("", (rank,), runtime.host_name, reason)
                self._notify_owner(request.watch, rank, self._deaths[name])
                continue
            identity = (runtime.host, runtime.host_name, name, runtime.address, runtime.key)
            lost_hosts, ignored = list(runtime.lost_hosts.values()), self.settings.ignored_signals
            child.pipe.send(messages.InitProc(*identity, lost_hosts, ignored, request.inherited))
            proc = self._procs[name] = _Proc(name, child.pipe.send, request.watch, child)
            self._by_descriptor[child.pipe.connection.fileno()] = child
            self._poll.register(child.pipe.connection, select.EPOLLIN)
            threading.Thread(target=self._await_exit, args=(proc, child), daemon=True).start()

    def _start_child(self, label: str, rank: int) -> Child:
        settings = self.settings
        warm = settings.warm_source(label, rank) if settings.warm_source else None
        child = warm or Child.fresh(settings)
        child.assign(label, rank, settings.log_path and settings.log_path(rank, label), self.output)
        return child

    def _kill_procs(self, request: messages.KillProcs) -> None:
        self._open_calls.open(request.reply, _OpenCall(messages.SERVICE, request.targets))
        for name, rank in request.targets:
            if proc := self._procs.get(name):
                self._kill(proc)
            else:
                self._deaths.pop(name, None)
                self._open_calls.add(request.reply, (rank, messages.VALUE, b""))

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
                text = f"did not stop in {STOP_SECONDS} s, and is killed"
                self.output.add((child.label, 2, text, [child.rank]))
                child.kill()
                self._later(_SILENCE_SECONDS, give_up)

        def give_up() -> None:
            if self._procs.get(proc.name) is proc and reply:
                text = "has outlived SIGKILL, so it is stuck in the kernel; it counts as stopped"
                self.output.add((child.label, 2, text, [child.rank]))
                self._open_calls.add(reply, (rank, messages.VALUE, b""))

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
        """Handles what the child has sent. Returns False when there is no more for now."""
        try:
            for message in child.pipe.receive(_NONBLOCKING):
                self.handle(message)  # type: ignore[arg-type]
        except BlockingIOError:
            return False
        except Exception as error:
            if not isinstance(error, EOFError):  # Messages were lost, so fail the proc's calls.
                traceback.print_exc()
                child.kill()
            self._hang_up(child)
            return False
        return True

    def _hang_up(self, child: Child) -> None:
        if self._by_descriptor.pop(child.pipe.connection.fileno(), None):
            self._poll.unregister(child.pipe.connection)

    def _describe_death(self, proc: _Proc, child: Child, status: int) -> MeshFailure:
        reason = f"process {child.process.pid} {describe_exit(status)}"
        is_oom = status == -signal.SIGKILL and oom_kills() > proc.earlier_oom_kills
        if is_oom:
            reason += " from the kernel's OOM killer"
        if proc.exit_reason:
            reason += f". {proc.exit_reason}"
        host = self._runtime.host_name
        return MeshFailure("", (child.rank,), host, reason, exit_status=status, oom_killed=is_oom)

    def _await_exit(self, proc: _Proc, child: Child) -> None:
        returncode = child.wait()
        if self._runtime.host != messages.MAIN_HOST:
            self.output.flush()  # The hub may close as soon as it hears of the exit.
        with self._lock:
            while child.pipe.connection.fileno() in self._by_descriptor and self._read(child):
                pass
            self._hang_up(child)
            del self._procs[proc.name]
            child.close()
            death = None if proc.stopping else self._describe_death(proc, child, returncode)
            if death:
                self._deaths[proc.name] = death
                self._notify_owner(proc.watch, child.rank, death)
            # Owners are told before calls fail, so a caller that respawns finds the loss recorded.
            for hosted in proc.actors.values():
                if death or not _owner_stopped_proc(proc, hosted):
                    self._notify_owner(hosted.watch, hosted.rank, death)
            self._open_calls.refuse_all(proc.name, None, self._explain(None, death))
            for host in proc.spawned_on:
                self.handle(messages.OwnerGone(host, (self._runtime.host, proc.name)))


def become_host(
    host: int, host_name: str, address: str, key: bytes, settings: ProcSettings
) -> Relay:
    """Installs a new runtime in this process, and starts the host's relay in it."""
    allow_many_descriptors()
    runtime = Runtime(host, host_name, messages.RELAY_PROC, address, key)
    actors = LocalActors(runtime, lends_main_thread=False)
    actors.bootstrapped.set()
    relay = Relay(runtime, actors.receive, settings)
    runtime.relay, runtime.send = relay, relay.handle
    install_runtime(runtime)
    return relay


def current_relay() -> Relay:
    """Returns the relay that runs in this process. Raises RuntimeError in a proc."""
    relay = current_runtime().relay
    if not isinstance(relay, Relay):
        raise RuntimeError("This process is a proc. Use run_on_host to reach its relay.")
    return relay


def _request_to_stop(actor: str, timeout: float) -> messages.Invoke:
    return messages.Invoke(0, actor, messages.STOP, False, pack(timeout), messages.NO_SHAPE, None)


def _owner_stopped_proc(proc: _Proc, hosted: _HostedActor) -> bool:
    """True if the actor's owner is stopping the whole proc, so need not be told the actor ended."""
    return proc.stopping and hosted.watch[:2] == proc.watch[:2]
