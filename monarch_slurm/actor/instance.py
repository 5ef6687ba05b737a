"""One live actor: its mailbox, and the loop that works through it."""

import pickle
import traceback
from queue import SimpleQueue
from typing import Any

import cloudpickle

from monarch_slurm.actor import messages
from monarch_slurm.actor.channel import Port
from monarch_slurm.actor.context import message_rank
from monarch_slurm.actor.failure import ActorError, MeshFailure, SupervisionError
from monarch_slurm.actor.messages import LOST, Invoke
from monarch_slurm.actor.runtime import Runtime
from monarch_slurm.actor.shape import Point


class Instance:
    def __init__(self, runtime: Runtime, construction: Invoke) -> None:
        self._runtime = runtime
        self._name = construction.call.actor
        self._rank = construction.rank
        self._owner: messages.Address
        self._owner, payload = pickle.loads(construction.call.payload)
        self._actor: Any = None
        self._failure: MeshFailure | None = None
        self.mailbox: SimpleQueue[Invoke] = SimpleQueue()
        self.mailbox.put(Invoke(self._rank, construction.call._replace(payload=payload)))

    def serve(self) -> None:
        while True:
            rank, call = self.mailbox.get()
            if self._failure is None:
                message_rank.set(Point(rank, call.extent))
                try:
                    self._handle(rank, call)
                except BaseException as exception:
                    self._fail(self._wrap(exception, call))
            if self._failure and call.reply:
                error = pickle.dumps(SupervisionError(self._failure.report()))
                self._runtime.send(messages.Reply(call.reply, (rank, LOST, error)))

    def _handle(self, rank: int, call: messages.Call) -> None:
        if call.method == messages.CONSTRUCT:
            cls, args, kwargs = pickle.loads(call.payload)
            self._actor = cls(*args, **kwargs)
            return
        marked = getattr(type(self._actor), call.method)
        port: Port[Any] = Port(call.reply, rank) if call.reply else _NoReply()
        try:
            args, kwargs = pickle.loads(call.payload)
            if marked.explicit_response_port:
                marked.method(self._actor, port, *args, **kwargs)
            else:
                port.send(marked.method(self._actor, *args, **kwargs))
        except Exception as exception:
            if marked.explicit_response_port or not call.reply:
                raise
            port.exception(self._wrap(exception, call))

    def _wrap(self, exception: BaseException, call: messages.Call) -> ActorError:
        frames = exception.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_code.co_filename == __file__:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(exception), exception, frames))
        try:
            pickle.loads(cloudpickle.dumps(exception))
        except Exception:
            exception = RuntimeError(f"{type(exception).__name__}: {exception}")
        host = self._runtime.host_name
        message = f"{self._name}.{call.method}() failed on rank {self._rank}, host {host}."
        return ActorError(exception, message, text, self._rank, host)

    def _fail(self, error: ActorError) -> None:
        self._failure = MeshFailure(self._name, (self._rank,), error.host, str(error), error)
        self._runtime.send(messages.Report(*self._owner, cloudpickle.dumps(self._failure)))


class _NoReply(Port[Any]):
    def __init__(self) -> None:
        pass

    def _post(self, kind: int, value: object) -> None:
        pass
