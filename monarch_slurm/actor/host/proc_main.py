"""A proc's program: `python -m monarch_slurm.actor.host.proc_main CONNECTION STACKS [MODULE]`.

If a module is given, its `warm_up()` runs while the proc waits to be needed.
"""

import atexit
import faulthandler
import importlib
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator

from monarch_slurm.actor.failure import format_user_traceback
from monarch_slurm.actor.future import run_if_coroutine
from monarch_slurm.actor.host import linux
from monarch_slurm.actor.host.process import STACK_SIGNAL
from monarch_slurm.actor.host.reaper_client import report_to_reaper
from monarch_slurm.actor.host.warm_start import import_packages_before_their_modules
from monarch_slurm.actor.instance import ProcessExit
from monarch_slurm.actor.local_actors import LocalActors
from monarch_slurm.actor.runtime import Runtime, install_runtime
from monarch_slurm.actor.supervision import exit_now
from monarch_slurm.actor.transport import messages
from monarch_slurm.actor.transport.pipe import Pipe
from monarch_slurm.actor.transport.serialization import unpack


def main(descriptor: int, stack_file: int) -> None:
    """Sets the proc up as its relay's first message says, and serves actors until it is stopped."""
    faulthandler.enable()
    linux.allow_many_descriptors()
    pipe = Pipe(socket.socket(fileno=descriptor))
    incoming = _messages(pipe)
    while isinstance(init := next(incoming), messages.WarmUp):
        function, arguments = pickle.loads(init.call)
        function(*arguments)
    assert isinstance(init, messages.InitProc)
    for passed in (descriptor, stack_file):
        os.set_inheritable(passed, False)
    faulthandler.register(STACK_SIGNAL, stack_file)
    for number in init.ignored_signals:
        signal.signal(number, linux.ignore_signal)
    if signal.SIGTERM in init.ignored_signals:
        os.register_at_fork(after_in_child=linux.restore_sigterm_in_fork)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, init.ignored_signals)
    report_to_reaper()
    inherited = init.inherited
    sys.path[:] = dict.fromkeys([*pickle.loads(inherited.search_path), *sys.path])
    os.environ.setdefault("PYTHONBREAKPOINT", "monarch_slurm.actor.debugging.remote_pdb.set_trace")
    if "torch" not in sys.modules:  # a warm proc has already done its large imports
        import_packages_before_their_modules()

    runtime = Runtime(init.host, init.host_name, init.proc, init.address, init.key)
    runtime.main, runtime.hosts = inherited.main, inherited.hosts
    runtime.lost_hosts = {news.lost: news for news in init.lost_hosts}
    runtime.send = pipe.send
    actors = LocalActors(runtime, lends_main_thread=True)
    install_runtime(runtime)
    atexit.register(pipe.flush, 5)

    def listen() -> None:
        try:
            for message in incoming:
                actors.receive(message)
                del message  # The message may hold shared memory.
        except Exception:
            traceback.print_exc()
            exit_now(1)

    threading.Thread(target=listen, name="listener", daemon=True).start()
    try:
        if inherited.bootstrap:
            run_if_coroutine(unpack(inherited.bootstrap)())
    except BaseException as exception:
        reason = f"Its bootstrap raised an exception.\n{format_user_traceback(exception).rstrip()}"
        runtime.send(messages.ExitReason(*runtime.proc_id, reason))
        sys.exit(1)
    actors.bootstrapped.set()
    try:
        actors.lend_main_thread()
    except ProcessExit as leaving:
        sys.exit(*leaving.args)


def _messages(pipe: Pipe) -> Iterator[messages.Message]:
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
