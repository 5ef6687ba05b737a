"""The commands that talk to a program while it runs."""

import os
from argparse import Namespace
from typing import Literal

from monarch_slurm.cli.parsing import Commands
from monarch_slurm.errors import InputError, MonarchSlurmError
from monarch_slurm.report.history import History
from monarch_slurm.rundir import RunDir


def register(commands: Commands) -> None:
    for name, command in (("stacks", stacks), ("debug", debug)):
        commands.add(name, command).add_argument(
            "target", metavar="DIR|PID", help="a run directory, or the pid of a plain program"
        )


def stacks(arguments: Namespace) -> None:
    """Print every worker's Python stack, grouped by where they stand."""
    _visit(arguments.target, "stacks")


def debug(arguments: Namespace) -> None:
    """Attach to the workers that wait at a breakpoint()."""
    _visit(arguments.target, "debug")


def _visit(target: str, purpose: Literal["debug", "stacks"]) -> None:
    from monarch_slurm.actor.console import visit
    from monarch_slurm.controller.rendezvous import look_up

    if target.isdecimal() and not os.path.isdir(target):
        try:
            visit(int(target), purpose)
        except ConnectionRefusedError:
            raise InputError(
                f"Process {target} on this machine is not a program with actors. "
                "For a run, give its directory."
            ) from None
        return
    rundir = RunDir.existing(target)
    history = History.read(rundir)
    console = look_up(rundir, history.job_epoch, "console") if history.job_epoch else None
    if console is None:
        raise InputError(f"The run has no workers now: it is {history.state}.")
    try:
        visit(console, purpose)
    except (ConnectionError, TimeoutError) as error:
        host = history.controller.host if history.controller else "its head node"
        raise MonarchSlurmError(
            f"Cannot reach the controller at {console.address}: {error}. Try from {host}."
        ) from None
