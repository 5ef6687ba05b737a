"""The actor that lends a proc's main thread to the user's code. It imports no torch."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from monarch_slurm.actor import Actor, all_hosts, current_rank, endpoint
from monarch_slurm.actor.failure import format_exception
from monarch_slurm.actor.instance import ProcessExit
from monarch_slurm.actor.lifeline import ignore_signal
from monarch_slurm.actor.root import as_main_program
from monarch_slurm.guest.running import run_entry
from monarch_slurm.recipe.entry import Entry
from monarch_slurm.spmd import rank_environment

__tracebackhide__ = True


class Runner(Actor):
    """The process ends when the code does, with the status that `python` would give."""

    def __init__(self, variables: dict[str, str], defaults: dict[str, str]) -> None:
        os.environ.update(defaults | dict(os.environ) | variables)

    @endpoint
    def pid(self) -> int:
        return os.getpid()

    @endpoint
    def run_script(self, entry: Entry, args: list[str], address: str, port: int) -> None:
        os.environ.update(rank_environment(current_rank(), address, port), ROLE_NAME="default")
        with _ending_the_process():
            run_entry(entry, args)

    @endpoint
    def run_program(self, entry: Entry, args: list[str]) -> None:
        with _ending_the_process(), as_main_program():
            run_entry(entry, args, all_hosts())


@contextlib.contextmanager
def _ending_the_process() -> Iterator[None]:
    try:
        yield
    except SystemExit as leaving:
        raise ProcessExit(leaving.code) from None
    except BaseException as exception:
        print(format_exception(exception), end="", file=sys.stderr)
        raise
    raise ProcessExit(0)


def pass_on_sigterm() -> bool:
    """Returns whether the code has a handler, and so may want a moment to save."""
    handler = signal.getsignal(signal.SIGTERM)
    if is_handled := callable(handler) and handler is not ignore_signal:
        os.kill(os.getpid(), signal.SIGTERM)
    return is_handled
