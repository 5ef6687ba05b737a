"""Starts a run's `run.hook`, in a process that neither a signal nor our own exit ends."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

from monarch_slurm.run import hook_main
from monarch_slurm.run.state import RunState
from monarch_slurm.rundir import RunDir, events, read_json
from monarch_slurm.slurm import commands
from monarch_slurm.slurm.job import IS_SUCCESSOR, JOB_RUN_DIR, SCRIPT_ARGUMENTS
from monarch_slurm.slurm.signals import slurm_signals_blocked

LIMIT_SECONDS = 60

_ERROR_CHARACTERS = 4000
# A job that the hook submits would take these for its own.
_OF_THIS_JOB = (IS_SUCCESSOR, JOB_RUN_DIR, SCRIPT_ARGUMENTS)


def command_of(rundir: RunDir) -> str | None:
    """None too for someone else's run, whose command is not to be run in our name."""
    if not rundir.recipe.exists():
        return None
    if {rundir.path.stat().st_uid, rundir.recipe.stat().st_uid} != {os.geteuid()}:
        return None
    command = read_json(rundir.recipe)["recipe"]["run"].get("hook")
    return command if isinstance(command, str) and command.strip() else None


def start(
    rundir: RunDir, history: RunState, event: events.Finished | events.Requeued, command: str
) -> subprocess.Popen[bytes]:
    ending = event if isinstance(event, events.Finished) else None
    error = (ending and ending.error) or ""
    progress = rundir.read_progress()
    details = {
        "EVENT": ending.state if ending else "requeued",
        "RUN_DIR": rundir,
        "RUN_NAME": history.launch and history.launch.name,
        "JOB_ID": history.job_id,
        "STEP": progress.step,
        "LOSS": progress.loss,
        "CAUSE": None if ending else history.recoveries[-1].cause,
        "ERROR": _abridged(error).replace("\0", ""),
    }
    env = {
        name: text
        for name, text in commands.environment_without_job().items()
        if name not in _OF_THIS_JOB
    }
    env |= {f"MONARCH_SLURM_{name}": "" if v is None else str(v) for name, v in details.items()}
    env[hook_main.COMMAND] = command  # it may hold a token, which `ps` would show
    with _log(rundir).open("ab") as log, slurm_signals_blocked():
        return subprocess.Popen(
            [sys.executable, "-I", "-S", hook_main.__file__, str(LIMIT_SECONDS)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=_working_directory(rundir),
            env=env,
            start_new_session=True,
        )


def _abridged(error: str) -> str:
    """A traceback names its exception last."""
    gap = "\n...\n"
    part = (_ERROR_CHARACTERS - len(gap)) // 2
    return error if len(error) <= _ERROR_CHARACTERS else error[:part] + gap + error[-part:]


def _working_directory(rundir: RunDir) -> Path:
    """That of the launch, wherever the process that fires the hook happens to be."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        directory = Path(read_json(max(rundir.code.glob("launch-*/launch.json")))["directory"])
        if directory.is_dir():
            return directory
    return rundir.path


def _log(rundir: RunDir) -> Path:
    path = rundir.logs / "hook.log"
    try:
        path.touch()
    except OSError:  # a full disk is worth hearing of
        return Path(os.devnull)
    return path
