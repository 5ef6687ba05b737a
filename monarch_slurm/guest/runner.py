"""The actor that lends a proc's main thread to the user's code. It imports no torch."""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

from monarch_slurm.actor import Actor, all_hosts, current_rank, endpoint, tag_exception
from monarch_slurm.actor.failure import format_user_traceback
from monarch_slurm.actor.instance import ProcessExit
from monarch_slurm.actor.lifeline import ignore_signal
from monarch_slurm.actor.root import as_main_program
from monarch_slurm.guest.orders import LoopActor
from monarch_slurm.guest.running import run_entry
from monarch_slurm.guest.signals import TERMINATED, take_handled_sigterm, watch_for_sigterm
from monarch_slurm.guest.spawned_workers import protect_spawned_workers
from monarch_slurm.node.seats import place_worker
from monarch_slurm.recipe.entry import EntryPoint
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.spmd import rank_environment

__tracebackhide__ = True


class UserCodeRunner(Actor):
    """The process ends when the code does, with the status that `python` would give."""

    def __init__(self, variables: dict[str, str], defaults: dict[str, str]) -> None:
        os.environ.update(defaults | dict(os.environ) | variables)

    @endpoint
    def pid(self) -> int:
        return os.getpid()

    @endpoint
    def bind_cpus(self, recipe: Recipe, workers_per_machine: int, gpus: list[int]) -> None:
        """`gpus` has each host's count. A script takes its GPU by LOCAL_RANK, so no layout."""
        point = current_rank()
        slot = point.rank % workers_per_machine
        place_worker(recipe, workers_per_machine, None, gpus[point["hosts"]], slot)

    @endpoint
    def run_script(
        self, entry: EntryPoint, args: list[str], address: str, port: int, shares_gpus: bool
    ) -> None:
        """With `shares_gpus`, the nodes are one machine, and each must see only its part."""
        point = current_rank()
        os.environ.update(rank_environment(point, address, port), ROLE_NAME="default")
        if shares_gpus:
            name = (
                "HIP_VISIBLE_DEVICES"
                if "HIP_VISIBLE_DEVICES" in os.environ
                else "CUDA_VISIBLE_DEVICES"
            )
            visible = os.environ.get(name, ",".join(map(str, range(point.extent.nelements))))
            first = point["hosts"] * point.size("gpus")
            os.environ[name] = ",".join(visible.split(",")[first : first + point.size("gpus")])
        with _ending_the_process():
            run_entry(entry, args)

    @endpoint
    def run_program(self, entry: EntryPoint, args: list[str]) -> None:
        with _ending_the_process(), as_main_program():
            run_entry(entry, args, all_hosts())


@contextlib.contextmanager
def _ending_the_process() -> Iterator[None]:
    pid = os.getpid()
    watch_for_sigterm()
    protect_spawned_workers()
    try:
        yield
    except SystemExit as leaving:
        raise ProcessExit(leaving.code or _status_of_clean_exit()) from None
    except BaseException as exception:
        print(format_user_traceback(exception), end="", file=sys.stderr)
        if os.getpid() != pid:  # in a fork, whose failure is not the rank's
            raise ProcessExit(1) from None
        if LoopActor.steps_done is not None:
            tag_exception(exception, steps_done=LoopActor.steps_done)
        raise
    raise ProcessExit(_status_of_clean_exit())


def _status_of_clean_exit() -> int:
    """Many SIGTERM handlers exit with 0, which would pass for the end of the work."""
    return TERMINATED if take_handled_sigterm() else 0


def pass_on_sigterm(has_had_it: bool) -> bool:
    """Returns whether the code has a handler, and so may want a moment to save."""
    handler = signal.getsignal(signal.SIGTERM)
    is_handled = callable(handler) and handler is not ignore_signal
    if is_handled and not has_had_it:
        os.kill(os.getpid(), signal.SIGTERM)
    return is_handled
