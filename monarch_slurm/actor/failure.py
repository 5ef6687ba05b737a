"""The errors that an actor's callers see, and the failures that its owner is told of."""

import os
import pickle
import sys
import traceback
from dataclasses import dataclass
from functools import cached_property
from types import FrameType
from typing import Any

import cloudpickle

PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep
"""Frames under this folder are hidden from tracebacks, stack dumps and the debugger."""
_TAGS = "_monarch_slurm_tags"


class ActorError(Exception):
    """An endpoint raised `exception`, on `rank` of its mesh and on `host`. The actor survives."""

    def __init__(
        self,
        exception: BaseException,
        message: str = "A remote actor call has failed.",
        *,
        rank: int = 0,
        host: str = "",
    ) -> None:
        super().__init__(message)
        # The exception stays pickled, since relays and owners may be unable to import its class.
        try:
            self._pickled = cloudpickle.dumps(exception)
        except Exception:
            self._pickled = b""
        self.message = message
        self.traceback = format_user_traceback(exception)
        self.tags = _collect_tags(exception)
        """What `tag_exception` attached to the exception, or to those that led to it."""
        self.rank = rank
        self.host = host

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "exception"}
        return _blank_error, (self.message,), state

    @cached_property
    def exception(self) -> BaseException:
        """The original exception, or a RuntimeError with its text if it cannot be unpickled."""
        try:
            original: BaseException = pickle.loads(self._pickled)
        except Exception:
            return RuntimeError(self.traceback.rstrip().rpartition("\n")[2])
        return original

    def __str__(self) -> str:
        return f"{self.message}\n{self.traceback.rstrip()}"


def tag_exception(exception: BaseException, /, **tags: int | str) -> BaseException:
    """Attaches values that reach `ActorError.tags` even if the exception cannot be pickled."""
    vars(exception).setdefault(_TAGS, {}).update(tags)
    return exception


def _collect_tags(exception: BaseException | None) -> dict[str, int | str]:
    """Merges the tags along a chain of exceptions. Those of the outer ones take precedence."""
    tags: dict[str, int | str] = {}
    seen = set()
    while exception is not None and id(exception) not in seen:
        seen.add(id(exception))
        tags = vars(exception).get(_TAGS, {}) | tags
        exception = exception.__cause__ or exception.__context__
    return tags


def _blank_error(message: str) -> ActorError:
    return ActorError.__new__(ActorError, message)


def as_actor_error(exception: BaseException, callee: str, rank: int, host: str) -> ActorError:
    """Wraps an exception that the function `callee` raised, to be sent to its caller."""
    message = f"{callee}() failed on rank {rank}, host {host}."
    return ActorError(exception, message, rank=rank, host=host)


def format_user_traceback(exception: BaseException) -> str:
    """Formats an exception's traceback, without our frames above the user's first one."""
    frames = exception.__traceback__
    while frames and _is_internal(frames.tb_frame):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(exception), exception, frames))


def _is_internal(frame: FrameType) -> bool:
    is_ours = frame.f_code.co_filename.startswith((PACKAGE_FOLDER, "<frozen runpy>"))
    names = frame.f_globals
    return is_ours or names.get("__name__") == "contextlib" or "__tracebackhide__" in names


class SupervisionError(RuntimeError):
    """A call involves an actor that has failed or was stopped."""


@dataclass(frozen=True)
class MeshFailure:
    """Tells the owner of a mesh that some of its ranks are lost."""

    mesh_name: str
    ranks: tuple[int, ...]
    host: str
    reason: str
    error: ActorError | None = None
    """What the actor raised, if that is why it failed."""
    host_lost: bool = False
    exit_status: int | None = None
    """If the process ended, its exit status, or minus the signal that killed it."""
    oom_killed: bool = False
    """Whether it was the kernel's out-of-memory killer that ended the process."""
    mesh: None = None

    def report(self) -> str:
        return str(self)

    def __str__(self) -> str:
        ranks = list(self.ranks)
        return f"Mesh {self.mesh_name} failed on {self.host}, crashed_ranks={ranks}: {self.reason}"


def unhandled_fault_hook(failure: MeshFailure) -> None:
    """Receives the failures that no owner handled. It is called on a thread of its own.

    To replace it, assign a function to `monarch_slurm.actor.unhandled_fault_hook`. If the hook
    returns, the failure is dropped. If it raises, the main thread gets a KeyboardInterrupt, and the
    program exits with status 1.
    """
    sys.exit(1)
