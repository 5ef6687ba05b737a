"""The actors of one process: their threads, and the dispatch of the messages that arrive."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue

from monarch_slurm.actor.failure import as_actor_error
from monarch_slurm.actor.instance import CLEANUP_SECONDS, Instance
from monarch_slurm.actor.runtime import Runtime
from monarch_slurm.actor.supervision import STOP_SECONDS, find_owned_mesh, root
from monarch_slurm.actor.transport import messages
from monarch_slurm.actor.transport.messages import Construct, Invoke, Message
from monarch_slurm.actor.transport.serialization import pack, unpack


class LocalActors:
    """Starts this process's actors, passes them their messages, and runs `run_on_proc` calls."""

    def __init__(self, runtime: Runtime, *, lends_main_thread: bool) -> None:
        self._runtime = runtime
        self._instances: dict[str, Instance] = {}
        self.bootstrapped = threading.Event()
        self._main_thread_is_free = lends_main_thread
        self._for_main_thread: SimpleQueue[Instance | None] = SimpleQueue()
        self._unfinished: dict[Instance, None] = {}

    def receive(self, message: Message) -> None:
        """Acts on a message that the relay has sent to this process."""
        if type(message) is Invoke:
            self._invoke(message)
        elif type(message) is messages.Deliver:
            if receiver := self._runtime.receivers.get(message.port):
                receiver.deliver(message.answers)
        elif type(message) is Construct:
            self._construct(message)
        elif type(message) is messages.HostLost:
            self._runtime.lose_host(message)

    def _construct(self, construction: Construct) -> None:
        name = construction.actor
        instance = Instance(construction, on_end=lambda: self._instances.pop(name, None))
        self._instances[name] = instance
        self._unfinished[instance] = None
        # The first actor gets the main thread, because some libraries work only there.
        if self._main_thread_is_free and not self._is_for_bootstrap(instance):
            self._main_thread_is_free = False
            self._for_main_thread.put(instance)
        else:
            threading.Thread(target=self._serve, args=(instance,), name=name, daemon=True).start()

    def _invoke(self, message: Invoke) -> None:
        if instance := self._instances.get(message.actor):
            if message.method == messages.STOP:
                instance.stop(unpack(message.payload))
            else:
                instance.post(message)
        elif message.actor == messages.SERVICE:
            threading.Thread(target=self._run_service, args=(message,), daemon=True).start()
        # Otherwise the actor has just ended, and the relay answers for it.

    def lend_main_thread(self) -> None:
        """Runs actors on the calling thread, one after another, until the process is to exit."""
        while instance := self._for_main_thread.get():
            self._serve(instance)
            self._main_thread_is_free = True

    def _is_for_bootstrap(self, instance: Instance) -> bool:
        """Returns whether the running bootstrap spawned this actor, and so may wait for it."""
        return not self.bootstrapped.is_set() and _was_spawned_here(instance)

    def _serve(self, instance: Instance) -> None:
        if not self._is_for_bootstrap(instance):
            self.bootstrapped.wait()
        instance.serve(_serve_async)
        del self._unfinished[instance]

    def _run_service(self, message: Invoke) -> None:
        runtime = self._runtime
        is_own_call = message.reply and message.reply[:2] == runtime.proc_id
        if not is_own_call:  # the bootstrap may be waiting for its own call
            self.bootstrapped.wait()
        if message.method == messages.STOP:
            self._stop_all()
            return
        try:
            is_ping = message.method == messages.PING
            function, args = (lambda: None, ()) if is_ping else unpack(message.payload)
            answer = (message.rank, messages.VALUE, pack(function(*args)))
        except Exception as exception:
            error = as_actor_error(exception, message.method, message.rank, runtime.host_name)
            answer = (message.rank, messages.ERROR, pack(error))
        if message.reply:
            runtime.send(messages.Reply(runtime.host, message.reply, answer))

    def _stop_all(self) -> None:
        """Stops the actors, newest first. Those spawned by this process are left to their owners.

        The wait for a stuck actor ends early enough to leave the others `CLEANUP_SECONDS`.
        """
        deadline = time.monotonic() + STOP_SECONDS - CLEANUP_SECONDS
        instances = [each for each in list(self._unfinished)[::-1] if not _was_spawned_here(each)]
        for instance in instances:
            instance.stop()
            if not instance.failure:
                instance.done.wait(max(deadline - time.monotonic(), 0))
        for instance in instances:
            instance.done.wait(CLEANUP_SECONDS if instance.failure else None)
        root.stop_owned_meshes()
        for instance in list(self._unfinished):
            instance.stop()
            instance.done.wait(CLEANUP_SECONDS if instance.failure else None)
        self._for_main_thread.put(None)


def _serve_async(instance: Instance, build: Callable[[], None]) -> None:
    from monarch_slurm.actor.async_loop import serve_async  # asyncio is slow to import

    serve_async(instance, build)


def _was_spawned_here(instance: Instance) -> bool:
    return find_owned_mesh(instance.name) is not None
