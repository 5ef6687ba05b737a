"""Builds the srun command that starts one agent on each node of the surrounding allocation."""

import os
import re
import shlex
from collections.abc import Sequence

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import SlurmSection
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.sbatch import bash_running, filename_pattern, setup_lines


def check_allocation() -> None:
    """Refuses a job that has divided a node's GPUs among several tasks."""
    fix = "Ask for --ntasks-per-node=1 and --gpus-per-node."
    has_gpus_per_task = "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.environ.get(
        "SLURM_TRES_PER_TASK", ""
    )
    if has_gpus_per_task and max(_tasks_per_node()) > 1:
        raise InputError(
            f"With --gpus-per-task, the one agent of a node would see only one task's GPUs. {fix}"
        )
    if "SLURM_NTASKS_PER_GPU" in os.environ:
        raise InputError(f"With --ntasks-per-gpu, srun cannot start one agent on each node. {fix}")


def _tasks_per_node() -> list[int]:
    """Returns the numbers of tasks that the job asked for, which may differ from node to node."""
    if "SLURM_NTASKS_PER_NODE" in os.environ:
        return _counts("SLURM_NTASKS_PER_NODE")
    # If no number was asked for, SLURM_TASKS_PER_NODE says how many tasks would fit.
    return _counts("SLURM_TASKS_PER_NODE") if "SLURM_NTASKS" in os.environ else [1]


def _counts(variable: str) -> list[int]:
    """Reads Slurm's notation for a count on each node, in which `8(x2),4` gives 8 and 4."""
    return [*map(int, re.findall(r"(?:^|,)([0-9]+)", os.environ.get(variable) or "1"))]


def srun_environment() -> dict[str, str]:
    """Turns off OOMKillStep, which from Slurm 24.11 on would kill all agents for a worker's OOM.

    Older releases refuse the option --oom-kill-step, and ignore its variable.
    """
    return {**os.environ, "SLURM_OOM_KILL_STEP": "0"}


def srun_options(slurm: SlurmSection, rundir: RunDir, nodes: int) -> list[str]:
    """Returns options for one task per node, which gets all its CPUs and survives other tasks."""
    cpus = _counts("SLURM_JOB_CPUS_PER_NODE")
    # SLURM_JOB_CPUS_PER_NODE also counts hardware threads that the job may not use.
    is_threading_limited = {"SLURM_THREADS_PER_CORE", "SLURM_HINT"} & os.environ.keys()
    if is_threading_limited and "SLURM_CPUS_PER_TASK" in os.environ:
        cpus.append(min(_tasks_per_node()) * int(os.environ["SLURM_CPUS_PER_TASK"]))
    options = {
        "nodes": nodes,
        "ntasks": nodes,
        "ntasks-per-node": 1,
        # Slurm 22.05 and 23.02 would give each task one CPU.
        "cpus-per-task": min(cpus),
        "cpu-bind": "none",
        # The controller decides what a lost task means, whatever the site's defaults are.
        "kill-on-bad-exit": 0,
        "no-kill": None,
        "wait": 0,
        "export": "ALL",
        "output": filename_pattern(rundir.logs, "agent-%t.log"),
        "open-mode": "append",
    }
    without = {name.lstrip("-").replace("_", "-") for name in slurm.srun_without}
    if unknown := without - options.keys():
        raise InputError(
            f"slurm.srun_without: {', '.join(sorted(unknown))} is not one of the srun options that "
            f"we set, which are {', '.join(options)}."
        )
    ours = [
        f"--{name}" if value is None else f"--{name}={value}"
        for name, value in options.items()
        if name not in without
    ]
    inside_a_step = ["--overlap"] if "SLURM_STEP_ID" in os.environ else []
    return [*ours, *inside_a_step, *slurm.srun_args]


def after_setup(
    setup: Sequence[str], command: Sequence[str], *, beside: Sequence[str] = ()
) -> tuple[list[str], dict[str, str]]:
    """Wraps `command` in a shell that first runs the set-up lines, and `beside` in the background.

    Returns the shell's command, and the variables to add to its environment.
    """
    lines = [*setup_lines(setup), *([f"{shlex.join(beside)} &"] if beside else [])]
    return bash_running("\n".join([*lines, f"exec {shlex.join(command)}"]))
