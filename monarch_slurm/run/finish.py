"""What follows an ending or a requeue: the hook fires, and the runs that wait hear of it.

Whoever writes such an event into the journal calls `announce`. Nothing here raises.
"""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from monarch_slurm.run import hook, waiting
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, events, exists_uncached
from monarch_slurm.slurm.commands import retry_while_unreachable

LIMIT_SECONDS = hook.LIMIT_SECONDS + 5

_hooks: list[subprocess.Popen[bytes]] = []


def announce(
    rundir: RunDir, event: events.Finished | events.Requeued, *, stay: bool = False
) -> None:
    """Slurm kills what a job leaves behind. So a process of the job must `stay` for the hook."""
    if stay:
        with contextlib.suppress(OSError):
            _sign(rundir).touch()
    ended = [(rundir, event)]
    for run, ending in ended:  # the list grows, as a failure passes down a chain
        with _harmless(f"the hook of {run} did not start"):
            _fire(run, ending)
        for waiter in waiting.waiters(run) if isinstance(ending, events.Finished) else ():
            with _harmless(f"{waiter} still waits, until its status is next read"):
                settle = partial(waiting.settle, waiter)
                if failure := retry_while_unreachable(settle) if stay else settle():
                    ended.append((waiter, failure))
    if stay:
        wait_for_hooks()
        with contextlib.suppress(OSError):
            _sign(rundir).unlink()


def settle(rundir: RunDir) -> None:
    """Let a waiting run go, or end it, if the others' endings call for that."""
    with _harmless(f"{rundir} still waits"):
        if failure := waiting.settle(rundir):
            announce(rundir, failure)


def wait_for_hooks() -> None:
    """For those that this process has started."""
    while _hooks:
        with contextlib.suppress(subprocess.TimeoutExpired):
            _hooks.pop().wait(LIMIT_SECONDS)


def seconds_needed(rundir: RunDir) -> float:
    """How much longer a job that has its ending may have to live."""
    return LIMIT_SECONDS if exists_uncached(_sign(rundir)) else 0


def _fire(rundir: RunDir, event: events.Finished | events.Requeued) -> None:
    if not (command := hook.command_of(rundir)):
        return
    history = RunState.read(rundir)
    if not any(entry == event and entry.time == event.time for _, entry in history.record.entries):
        return  # its writer was deposed, and another's ending stands
    which = "end" if isinstance(event, events.Finished) else len(history.recoveries)
    try:
        (rundir.control / f"hook-{history.launch_epoch}-{which}").touch(exist_ok=False)
    except FileExistsError:
        return
    except OSError:
        pass  # better twice than never
    _hooks.append(hook.start(rundir, history, event, command))


def _sign(rundir: RunDir) -> Path:
    return rundir.control / "aftermath"


@contextlib.contextmanager
def _harmless(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever it is, the run's outcome stands
        with contextlib.suppress(OSError):
            print(f"note: {consequence}: {error}", file=sys.stderr)
