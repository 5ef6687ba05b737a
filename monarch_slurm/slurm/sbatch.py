"""Writes batch scripts. Only set-up lines become shell code; every other value is quoted."""

import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.parallel_dims import requested_gpus
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rundir import RunDir

SETUP_FAILED = 78
"""The exit status of a script whose set-up failed."""

_CPUS_PER_GPU = 4
_SCRIPT = "MONARCH_SLURM_SHELL_SCRIPT"
_HIDE_OUTPUT = """\
# bash quotes a set-up line that fails, and the line may hold a secret.
find -L /proc/$$/fd/[12] -maxdepth 0 -type f -exec chmod go= {} +"""


def sbatch_options(recipe: Recipe, rundir: RunDir) -> dict[str, str | bool]:
    """Returns the recipe's sbatch options by name. True stands for one that takes no value."""
    slurm, cluster = recipe.slurm, recipe.cluster
    gpus = requested_gpus(recipe)
    cpus_per_proc = cluster.threads_per_proc or (_CPUS_PER_GPU if gpus else 1)
    options: dict[str, object] = {
        "job-name": recipe.run.name,
        "partition": slurm.partition,
        "account": slurm.account,
        "qos": slurm.qos,
        "time": slurm.time,
        "nodes": cluster.all_nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": (cluster.procs_per_node or gpus or 1) * cpus_per_proc,
        "gpus-per-node": slurm.gpus_per_node if gpus else None,
        "requeue": True,
        "no-kill": True if recipe.recovery.max_restarts and cluster.all_nodes > 1 else None,
        "output": filename_pattern(rundir.logs, "job-%j.log"),
        "open-mode": "append",
    }
    extra = slurm.extra_options
    for theirs, ours in (("no-requeue", "requeue"), ("cpus-per-gpu", "cpus-per-task")):
        if extra.get(theirs):
            del options[ours]
    options |= extra
    if options.get("array") or options.get("wrap"):
        raise InputError("slurm.extra cannot hold array or wrap: a run is one job of one script.")
    if taken := [name for name in ("parsable", "quiet", "wait") if options.get(name)]:
        raise InputError(f"slurm.extra.{taken[0]} would hide or delay the job's id. Remove it.")
    return {
        name: True if value is True else str(value)
        for name, value in options.items()
        if value is not None and value is not False and value != ""
    }


def batch_script(options: dict[str, str | bool], setup: Sequence[str], command: str) -> str:
    """Returns a batch script that sets the options, runs the set-up lines and execs `command`."""
    directives = [_directive(name, value) for name, value in options.items()]
    body = [*([_HIDE_OUTPUT] if setup else []), *setup_lines(setup), f"exec {command}"]
    return "\n".join(["#!/bin/bash", *directives, "", *body, ""])


def bash_running(script: str) -> tuple[list[str], dict[str, str]]:
    """Returns a command that runs the script, and the variables to add to its environment.

    The script is not on the command line, which `ps` shows to every user of the node.
    """
    return ["bash", "-c", f'eval "${_SCRIPT}"'], {_SCRIPT: f"unset {_SCRIPT}\n{script}"}


def filename_pattern(folder: Path, name: str) -> str:
    """Returns a path for Slurm's --output, in which `%` is special and a backslash disables it."""
    if "\\" in str(folder):
        raise InputError("Slurm cannot write logs under a path with a backslash. Change run.dir.")
    return f"{str(folder).replace('%', '%%')}/{name}"


def _directive(name: str, value: str | bool) -> str:
    if not isinstance(value, str):
        return f"#SBATCH --{name}"
    if re.search(r"[\x00-\x1f\x7f]", value):
        source = {"job-name": " (run.name)", "output": " (run.dir)"}.get(name, "")
        raise InputError(
            f"The value of sbatch's --{name}{source} has a line break or another control "
            f"character, which an #SBATCH line cannot hold: {value!r}. Remove it."
        )
    if value != shlex.quote(value):
        # sbatch's quoting is not the shell's: a backslash escapes inside any quotes.
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value}"


def setup_lines(setup: Sequence[str], key: str = "slurm.setup") -> list[str]:
    """Adds a check after each of the user's commands, because `set -e` lets `a && b` fail."""
    if not setup:
        return []
    lines = [
        f'setup_failed() {{ echo "{key}: status $1 from: $2" >&2; exit {SETUP_FAILED}; }}',
        "trap 'setup_failed $? \"$BASH_COMMAND\"' ERR",
    ]
    unfinished: list[str] = []
    problem = ""
    for line in "\n".join(setup).split("\n"):
        unfinished.append(line)
        command = "\n".join(unfinished)
        problem = syntax_problem(command)
        if not problem:
            label = shlex.quote(unfinished[0])
            lines += [command, f"(exit $?) || setup_failed $? {label}"]
            unfinished = []
    if unfinished:
        raise InputError(f"{key} is not valid shell from {unfinished[0]!r} on: {problem}")
    return [*lines, "trap - ERR", ""]


def syntax_problem(command: str) -> str:
    """Returns bash's complaint about an invalid or unfinished command, or an empty string."""
    if command.endswith("\\"):
        return "the last line ends in a backslash"
    result = subprocess.run(["bash", "-n"], input=command, capture_output=True, text=True)
    complaints = [line for line in result.stderr.splitlines() if " line " in line]
    return complaints[0] if complaints else ""
