"""The commands for a live run: `stop`, `cancel`, `stacks`, `debug`, `profile` and `replica`."""

import os
import sys
from argparse import Namespace
from typing import Literal

from monarch_slurm.cli.parser import Commands
from monarch_slurm.errors import InputError, MonarchSlurmError
from monarch_slurm.rundir import RunDir


def register(commands: Commands) -> None:
    """Add this module's commands to the parser."""
    commands.on_run("stop", stop)
    commands.on_run("cancel", cancel)
    for name, command in (("stacks", stacks), ("debug", debug)):
        add = commands.add(name, command).add_argument
        add("target", metavar="DIR|PID", help="a run directory, or the pid of a plain program")
    add = commands.on_run("profile", profile).add_argument
    add("--steps", type=int, default=3, metavar="N", help="1 to 100; 3 by default")
    add("--ranks", nargs="+", default=["0"], help="such as 0,8-11 or all; rank 0 by default")
    actions = commands.group("replica", "Take a replica out of a run, or bring it back.")
    for name, command in (("leave", leave), ("join", join)):
        add = actions.on_run(name, command).add_argument
        add("number", type=int, metavar="N", help="as in `status --json`")


def stop(arguments: Namespace) -> None:
    """Have a run save and exit, and wait until it has."""
    _end(arguments.dir, saves=True)


def cancel(arguments: Namespace) -> None:
    """End a run at once, without saving."""
    _end(arguments.dir, saves=False)


def _end(directory: str, *, saves: bool) -> None:
    from monarch_slurm.launch.handle import Run
    from monarch_slurm.run.state import RunState

    handle = Run(directory)
    if RunState.read(RunDir(handle.dir)).finished:
        hint = "A job queued with sbatch is unknown until it starts: use scancel."
        print(f"Nothing was running. {hint}")
    (handle.stop if saves else handle.cancel)()
    status = handle.wait()
    saved = f"step {status.checkpoints[-1].step}" if status.checkpoints else "none"
    where = f" at step {status.step}. Latest checkpoint: {saved}" if status.steps else ""
    print(f"The run is {status.state}{where}.")
    if status.error:
        print(status.error)


def stacks(arguments: Namespace) -> None:
    """Print every worker's Python stack, grouped by where they stand."""
    _attach(arguments.target, "stacks")


def debug(arguments: Namespace) -> None:
    """Attach to the workers that wait at a breakpoint()."""
    _attach(arguments.target, "debug")


def _attach(target: str, purpose: Literal["debug", "stacks"]) -> None:
    from monarch_slurm.actor.debugging import attach_console
    from monarch_slurm.run.rendezvous import look_up
    from monarch_slurm.run.state import RunState

    if target.isdecimal() and not os.path.isdir(target):
        try:
            attach_console(int(target), purpose)
        except ConnectionRefusedError:
            problem = f"Process {target} on this machine is not a program with actors."
            raise InputError(f"{problem} For a run, give its directory.") from None
        return
    rundir = RunDir.existing(target)
    run_state = RunState.read(rundir)
    console = look_up(rundir, run_state.job_epoch, "console") if run_state.job_epoch else None
    if console is None:
        raise InputError(f"The run has no workers now: it is {run_state.state}.")
    try:
        attach_console(console, purpose)
    except (ConnectionError, TimeoutError) as error:
        host = run_state.controller.host if run_state.controller else "its head node"
        problem = f"Cannot reach the controller at {console.address}: {error}."
        raise MonarchSlurmError(f"{problem} Try from {host}.") from None


def profile(arguments: Namespace) -> None:
    """Take torch profiler traces of a running job's next steps."""
    from monarch_slurm.launch.profile import take_profile

    taken = take_profile(RunDir.existing(arguments.dir), arguments.steps, arguments.ranks)
    if taken.traces:
        print(*taken.traces, sep="\n", flush=True)
        print("Open a trace at https://ui.perfetto.dev or in chrome://tracing.", file=sys.stderr)
    if taken.problems:
        raise MonarchSlurmError("\n".join(taken.problems))


def leave(arguments: Namespace) -> None:
    """End a replica's workers. The others take over its share of each batch."""
    rundir, epoch, known, least = _find_replica(arguments)
    if len(known - rundir.replicas_away(epoch) - {arguments.number}) < least:
        raise InputError(f"That would leave fewer than recovery.min_replicas ({least}) replicas.")
    rundir.leave_request(arguments.number, epoch).touch()
    print(f"Replica {arguments.number} leaves within a few steps, or after the save under way.")


def join(arguments: Namespace) -> None:
    """Start a replica that has left. It copies its state from the others."""
    rundir, epoch, _, _ = _find_replica(arguments)
    if arguments.number not in rundir.replicas_away(epoch):
        raise InputError(f"Replica {arguments.number} was not asked to leave.")
    rundir.leave_request(arguments.number, epoch).unlink(missing_ok=True)
    print(f"Replica {arguments.number} starts as soon as it has nodes.")


def _find_replica(arguments: Namespace) -> tuple[RunDir, int, set[int], int]:
    """Return the run, its launch's epoch, its replicas, and the fewest replicas that it needs."""
    from monarch_slurm.run.state import RunState
    from monarch_slurm.run.stored_recipe import StoredRecipe
    from monarch_slurm.rundir import events

    run_state = RunState.read(rundir := RunDir.existing(arguments.dir))
    if (least := StoredRecipe.read(rundir).recipe.min_live_replicas) is None:
        raise InputError("Replicas can leave and join only with recovery.scope=replica.")
    known = {
        number
        for epoch, event in run_state.record.entries
        if epoch > run_state.launch_epoch and isinstance(event, events.GenerationStarted)
        for number in event.replicas
    }
    if run_state.finished or not known:
        raise InputError(f"The run has no replicas now: it is {run_state.state}.")
    if arguments.number not in known:
        raise InputError(f"There is no replica {arguments.number}. They are 0 to {max(known)}.")
    return rundir, run_state.launch_epoch, known, least
