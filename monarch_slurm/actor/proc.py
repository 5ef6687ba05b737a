"""The main program of a proc: `python -m monarch_slurm.actor.proc DESCRIPTOR PARENT_PID`."""

import faulthandler
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from queue import SimpleQueue

from monarch_slurm.actor import messages, runtime
from monarch_slurm.actor.instance import Instance
from monarch_slurm.actor.lifeline import die_with_parent
from monarch_slurm.actor.messages import Message
from monarch_slurm.actor.pipe import Pipe


def main(descriptor: int, parent_pid: int) -> None:
    die_with_parent(parent_pid)
    faulthandler.enable()
    os.set_inheritable(descriptor, False)
    pipe = Pipe(socket.socket(fileno=descriptor))
    incoming = _messages(pipe)
    welcome = next(incoming)
    assert isinstance(welcome, messages.Welcome)
    for number in welcome.ignored_signals:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, not passed on through exec
    signal.pthread_sigmask(signal.SIG_UNBLOCK, welcome.ignored_signals)
    sys.path[:] = dict.fromkeys([*welcome.search_path, *sys.path])

    here = runtime.Runtime(welcome.host, welcome.host_name, welcome.proc)
    instances: dict[str, Instance] = {}
    first_instance: SimpleQueue[Instance] = SimpleQueue()

    def invoke(message: messages.Invoke) -> None:
        if message.call.method != messages.CONSTRUCT:
            instances[message.call.actor].mailbox.put(message)
            return
        instance = instances[message.call.actor] = Instance(here, message)
        if len(instances) == 1:
            first_instance.put(instance)
        else:
            threading.Thread(target=instance.serve, daemon=True).start()

    def listen() -> None:
        for message in incoming:
            here.receive(message)

    here.send, here.invoke = pipe.send, invoke
    runtime.install(here)
    threading.Thread(target=listen, name="listener", daemon=True).start()
    first_instance.get().serve()  # some libraries work only on the main thread


def _messages(pipe: Pipe) -> Iterator[Message]:
    try:
        while True:
            yield from pipe.receive()
    except EOFError:
        os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
