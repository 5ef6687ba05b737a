"""Raises an exception in another thread, to end an actor that ignores a request to stop."""

import ctypes
import sys
import traceback
from pathlib import Path

# An exception in these would harm the process's other actors: it would leave a module half
# imported, or a message half sent.
_UNINTERRUPTIBLE = (
    "<frozen importlib",
    *(str(Path(__file__).with_name(name)) for name in ("pipe.py", "relay.py")),
)


class StopInterrupt(BaseException):
    """The actor was asked to stop, and did not finish its current message in time."""


def try_to_interrupt(thread: int) -> bool:
    """Raises StopInterrupt in the thread when it next runs Python code.

    Returns False, and does nothing, if the thread is at a place where that is not safe.
    """
    if (innermost := sys._current_frames().get(thread)) is None:
        return True
    for frame, _ in traceback.walk_stack(innermost):
        if frame.f_code.co_filename.startswith(_UNINTERRUPTIBLE):
            return False
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread), ctypes.py_object(StopInterrupt)
    )
    return True
