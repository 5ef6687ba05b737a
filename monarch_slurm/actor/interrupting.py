"""Raises an exception in another thread, to end an actor that ignores a request to stop."""

import ctypes
import sys
import traceback


class StopInterrupt(BaseException):
    """The actor was asked to stop, and did not finish its current message in time."""


def try_to_interrupt(thread: int) -> bool:
    """Raises StopInterrupt in the thread when it next runs Python code.

    Returns False, and does nothing, if the thread is at a place where that is not safe.
    """
    if (innermost := sys._current_frames().get(thread)) is None:
        return True
    for frame, _ in traceback.walk_stack(innermost):
        # An exception here would harm the process's other actors: it would leave a module half
        # imported, or a message half sent.
        is_importing = frame.f_code.co_filename.startswith("<frozen importlib")
        if is_importing or "__uninterruptible__" in frame.f_globals:
            return False
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread), ctypes.py_object(StopInterrupt)
    )
    return True
