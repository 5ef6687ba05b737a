"""The commands that talk to a program while it runs."""

import os
import sys
from argparse import Namespace
from typing import Literal

from monarch_slurm.cli.parsing import Commands


def register(commands: Commands) -> None:
    for name, command in (("stacks", stacks), ("debug", debug)):
        commands.add(name, command).add_argument(
            "target", metavar="DIR|PID", help="a run directory, or the pid of a plain program"
        )
    parser = commands.on_run("profile", profile)
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="1 to 100; 3 by default")
    parser.add_argument(
        "--ranks", nargs="+", default=["0"], help="such as 0,8-11 or all; rank 0 by default"
    )


def stacks(arguments: Namespace) -> None:
    """Print every worker's Python stack, grouped by where they stand."""
    _visit(arguments.target, "stacks")


def debug(arguments: Namespace) -> None:
    """Attach to the workers that wait at a breakpoint()."""
    _visit(arguments.target, "debug")


def profile(arguments: Namespace) -> None:
    """Take torch profiler traces of a running job's next steps."""
    from monarch_slurm.errors import MonarchSlurmError
    from monarch_slurm.launch.profiling import take_profile
    from monarch_slurm.rundir import RunDir

    taken = take_profile(RunDir.existing(arguments.dir), arguments.steps, arguments.ranks)
    if taken.traces:
        print(*taken.traces, sep="\n", flush=True)
        print("Open a trace at https://ui.perfetto.dev or in chrome://tracing.", file=sys.stderr)
    if taken.problems:
        raise MonarchSlurmError("\n".join(taken.problems))


def _visit(target: str, purpose: Literal["debug", "stacks"]) -> None:
    from monarch_slurm.actor.console import visit
    from monarch_slurm.controller.rendezvous import look_up
    from monarch_slurm.errors import InputError, MonarchSlurmError
    from monarch_slurm.report.history import History
    from monarch_slurm.rundir import RunDir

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
