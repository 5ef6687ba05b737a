"""Fires `run.hook`, once for each ending and requeue, in a process that outlives its starter."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from monarch_slurm.run import hook_main
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, events, read_json
from monarch_slurm.rundir.logs import open_log
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.job import IS_SUCCESSOR, JOB_RUN_DIR, SCRIPT_ARGUMENTS
from monarch_slurm.slurm.signals import slurm_signals_blocked

LIMIT_SECONDS = 60
WAIT_SECONDS = LIMIT_SECONDS + 5

_ERROR_CHARACTERS = 4000
# These are removed, or a job that the hook submits would mistake itself for this run's job.
_JOB_VARIABLES = (IS_SUCCESSOR, JOB_RUN_DIR, SCRIPT_ARGUMENTS)

_started: list[subprocess.Popen[bytes]] = []


def fire(rundir: RunDir, event: events.Finished | events.Requeued) -> None:
    """Start the hook for an event, unless the event is not in the journal or has had its hook."""
    if not (command := _command_of(rundir)):
        return
    run_state = RunState.read(rundir)
    # The journal's copy of the event is redacted, so the two are matched by type and time.
    copies = (entry for _, entry in run_state.record.entries if isinstance(entry, type(event)))
    recorded = next((entry for entry in copies if entry.time == event.time), None)
    if recorded is None:
        return  # another process took the run over before this event was written
    which = "end" if isinstance(event, events.Finished) else len(run_state.recoveries)
    try:
        (rundir.control / f"hook-{run_state.launch_epoch}-{which}").touch(exist_ok=False)
    except FileExistsError:
        return
    except OSError:
        pass  # without the marker the hook may fire twice, which is better than never
    env = _environment(rundir, run_state, recorded)
    env[hook_main.COMMAND] = command  # it may hold a token, which `ps` would show in arguments
    with open_log(rundir.logs / "hook.log") as log, slurm_signals_blocked():
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", hook_main.__file__, str(LIMIT_SECONDS)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=_working_directory(rundir),
            env=env,
            start_new_session=True,
        )
    _started.append(process)


def wait_for_hooks() -> None:
    """Wait for the hooks that this process has started, as Slurm kills them when the job ends."""
    while _started:
        with contextlib.suppress(subprocess.TimeoutExpired):
            _started.pop().wait(WAIT_SECONDS)


def _command_of(rundir: RunDir) -> str | None:
    """The hook's command. None for another user's run, whose command must not run as our user."""
    if not rundir.recipe.exists():
        return None
    if {rundir.path.stat().st_uid, rundir.recipe.stat().st_uid} != {os.geteuid()}:
        return None
    command = read_json(rundir.recipe)["recipe"]["run"].get("hook")
    return command if isinstance(command, str) and command.strip() else None


def _environment(rundir: RunDir, run_state: RunState, event: events.Event) -> dict[str, str]:
    ending = event if isinstance(event, events.Finished) else None
    error = (ending.error or "") if ending else ""
    progress = rundir.read_progress()
    details = {
        "EVENT": ending.state if ending else "requeued",
        "RUN_DIR": rundir,
        "RUN_NAME": run_state.launch.name if run_state.launch else None,
        "JOB_ID": run_state.job_id,
        "STEP": progress.step,
        "LOSS": progress.loss,
        "CAUSE": None if ending else run_state.recoveries[-1].cause,
        "ERROR": _abridged(error).replace("\0", ""),
    }
    inherited = commands.environment_without_job()
    env = {name: text for name, text in inherited.items() if name not in _JOB_VARIABLES}
    for name, value in details.items():
        env[f"MONARCH_SLURM_{name}"] = "" if value is None else str(value)
    return env


def _abridged(error: str) -> str:
    """Cut out the middle of a long error, because a traceback names its exception last."""
    gap = "\n...\n"
    part = (_ERROR_CHARACTERS - len(gap)) // 2
    return error if len(error) <= _ERROR_CHARACTERS else error[:part] + gap + error[-part:]


def _working_directory(rundir: RunDir) -> Path:
    """The launch's working directory, wherever the process that fires the hook happens to be."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        directory = Path(read_json(max(rundir.code.glob("launch-*/launch.json")))["directory"])
        if directory.is_dir():
            return directory
    return rundir.path
