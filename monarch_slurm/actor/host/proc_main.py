"""A proc's program: `python -m monarch_slurm.actor.host.proc_main CONNECTION STACKS [MODULE]`.

With a module, it has that warm up while it waits to be needed.
"""

import atexit
import faulthandler
import importlib
import inspect
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator

from monarch_slurm.actor import runtime
from monarch_slurm.actor.failure import format_user_traceback
from monarch_slurm.actor.host.linux import (
    allow_many_descriptors,
    ignore_signal,
    restore_sigterm_in_forks,
)
from monarch_slurm.actor.host.process import STACK_SIGNAL
from monarch_slurm.actor.host.reaper_client import report_to_reaper
from monarch_slurm.actor.host.warm_start import import_packages_before_their_modules
from monarch_slurm.actor.instance import ProcessExit
from monarch_slurm.actor.local_actors import Residents
from monarch_slurm.actor.supervision import exit_now
from monarch_slurm.actor.transport import messages
from monarch_slurm.actor.transport.messages import Message
from monarch_slurm.actor.transport.pipe import Pipe
from monarch_slurm.actor.transport.serialization import Payload, unpack


def main(descriptor: int, stack_file: int) -> None:
    faulthandler.enable()
    allow_many_descriptors()
    pipe = Pipe(socket.socket(fileno=descriptor))
    incoming = _messages(pipe)
    welcome = next(incoming)
    assert isinstance(welcome, messages.Welcome)
    for inherited in (descriptor, stack_file):
        os.set_inheritable(inherited, False)
    faulthandler.register(STACK_SIGNAL, stack_file)
    for number in welcome.ignored_signals:
        signal.signal(number, ignore_signal)
    if signal.SIGTERM in welcome.ignored_signals:
        restore_sigterm_in_forks()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, welcome.ignored_signals)
    report_to_reaper()
    heritage = welcome.heritage
    sys.path[:] = dict.fromkeys([*pickle.loads(heritage.search_path), *sys.path])
    os.environ.setdefault("PYTHONBREAKPOINT", "monarch_slurm.actor.debugging.remote_pdb.set_trace")
    if "torch" not in sys.modules:  # a warm proc has its large imports behind it
        import_packages_before_their_modules()

    here = runtime.Runtime(
        welcome.host, welcome.host_name, welcome.proc, welcome.address, welcome.key
    )
    here.main, here.hosts = heritage.main, heritage.hosts
    here.lost_hosts = {news.lost: news for news in welcome.lost_hosts}
    here.send, here.residents = pipe.send, Residents(lends_main_thread=True)
    runtime.install(here)
    atexit.register(pipe.flush, 5)

    def listen() -> None:
        try:
            for message in incoming:
                here.receive(message)
                del message  # it may hold shared memory
        except Exception:
            traceback.print_exc()
            exit_now(1)

    threading.Thread(target=listen, name="listener", daemon=True).start()
    try:
        if heritage.bootstrap:
            _bootstrap(heritage.bootstrap)
    except BaseException as exception:
        reason = f"Its bootstrap raised an exception.\n{format_user_traceback(exception).rstrip()}"
        here.send(messages.LastWords(here.host, here.proc, reason))
        sys.exit(1)
    here.residents.bootstrapped.set()
    try:
        here.residents.lend_main_thread()
    except ProcessExit as leaving:
        sys.exit(*leaving.args)


def _bootstrap(payload: Payload) -> None:
    if inspect.iscoroutine(result := unpack(payload)()):
        import asyncio

        asyncio.run(result)


def _messages(pipe: Pipe) -> Iterator[Message]:
    try:
        while True:
            received = pipe.receive()[::-1]
            while received:
                yield received.pop()
    except EOFError:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    for module in sys.argv[3:]:
        importlib.import_module(module).warm_up()
    main(int(sys.argv[1]), int(sys.argv[2]))
