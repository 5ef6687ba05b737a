"""`breakpoint()` in a proc: a pdb whose input and output go through the hub's console."""

import bdb
import dis
import io
import pdb
import sys
from types import FrameType
from typing import IO, Any, cast

from monarch_slurm.actor.async_loop import _finished
from monarch_slurm.actor.calls import run_on_host
from monarch_slurm.actor.debugging.console import Pause, next_command, resumed
from monarch_slurm.actor.failure import PACKAGE_FOLDER
from monarch_slurm.actor.instance import Instance
from monarch_slurm.actor.runtime import current_runtime
from monarch_slurm.actor.supervision import current_owner
from monarch_slurm.actor.transport.messages import MAIN_HOST

_CALLERS = {each.__code__ for each in (Instance._build, Instance._serve_sync, _finished)}
"""The functions that call an actor's own methods."""


class _Terminal(io.StringIO):
    """pdb's stdin and stdout. Each read sends what pdb has printed, and waits for a command."""

    def __init__(self) -> None:
        super().__init__()
        self.where = ""
        runtime, owner = current_runtime(), current_owner()
        self._id = runtime.unique_name("pause")
        self._who = (owner.name.rsplit("-", 2)[0], getattr(owner, "rank", 0), runtime.host_name)

    def take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text

    def readline(self, size: int | None = -1, /) -> str:  # type: ignore[override]
        runtime = current_runtime()
        pause = Pause(self._id, runtime.proc_id, *self._who, self.where)
        asking = run_on_host(MAIN_HOST, next_command, pause, self.take())
        asking.wait()
        return asking.get() + "\n"

    def leave(self) -> None:
        run_on_host(MAIN_HOST, resumed, self._id, self.take()).wait()


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(PACKAGE_FOLDER)


class _RemotePdb(pdb.Pdb):
    def __init__(self) -> None:
        self._terminal = _Terminal()
        stream = cast(IO[str], self._terminal)
        super().__init__(stdin=stream, stdout=stream, nosigint=True, readrc=False)
        self.use_rawinput, self.prompt = False, ""

    def preloop(self) -> None:
        assert self.curframe
        code = self.curframe.f_code
        self._terminal.where = f"{code.co_filename}:{self.curframe.f_lineno} in {code.co_name}"
        super().preloop()

    def stop_here(self, frame: FrameType) -> bool:
        return not _is_ours(frame) and super().stop_here(frame)

    def dispatch_return(self, frame: FrameType, arg: object) -> Any:
        trace = super().dispatch_return(frame, arg)
        is_awaiting = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "YIELD_VALUE"
        caller = frame.f_back
        is_endpoint = caller and caller.f_code in _CALLERS
        if is_endpoint and not is_awaiting and not _is_ours(frame):
            self.set_continue()  # The user's method has returned, so stop stepping.
        return trace

    def set_continue(self) -> None:
        super().set_continue()
        self._terminal.leave()

    def set_quit(self) -> None:
        super().set_quit()
        self._terminal.leave()


def set_trace() -> None:
    """Pauses the caller in pdb. The actor's next exception will also open a post-mortem."""
    if isinstance(owner := current_owner(), Instance):
        owner.after_exception = lambda exception: _post_mortem(owner, exception)
    _RemotePdb().set_trace(sys._getframe(1))


def _post_mortem(instance: Instance, exception: BaseException) -> None:
    instance.after_exception = None
    if not isinstance(exception, bdb.BdbQuit):
        debugger = _RemotePdb()
        debugger.message(f"Post-mortem of {type(exception).__name__}: {exception}")
        debugger.reset()
        debugger.interaction(None, exception.__traceback__)
        debugger._terminal.leave()
