"""The srun command that starts one agent on each node of the surrounding allocation."""

import os
import re
import shlex
from collections.abc import Sequence

from monarch_slurm.errors import InputError
from monarch_slurm.recipe.schema import SlurmSection
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.script import filename_pattern, setup_lines


def check_allocation() -> None:
    if _tasks_per_node() > 1 and "SLURM_GPUS_PER_TASK" in os.environ:
        raise InputError(
            "With --gpus-per-task, the one agent of a node would see only one task's GPUs. "
            "Ask for --ntasks-per-node=1 and --gpus-per-node."
        )


def _tasks_per_node() -> int:
    return int(os.environ.get("SLURM_NTASKS_PER_NODE") or 1)


def srun_options(slurm: SlurmSection, rundir: RunDir, nodes: int) -> list[str]:
    cpus = re.findall(r"(?:^|,)([0-9]+)", os.environ.get("SLURM_JOB_CPUS_PER_NODE", "1"))
    is_threading_limited = {"SLURM_THREADS_PER_CORE", "SLURM_HINT"} & os.environ.keys()
    if is_threading_limited and "SLURM_CPUS_PER_TASK" in os.environ:  # the count has all threads
        cpus.append(str(_tasks_per_node() * int(os.environ["SLURM_CPUS_PER_TASK"])))
    options = {
        "nodes": nodes,
        "ntasks": nodes,
        "ntasks-per-node": 1,
        # Slurm 22.05 and 23.02 would give each task one CPU.
        "cpus-per-task": min(map(int, cpus)),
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
) -> list[str]:
    """`command`, in a shell that has run the set-up lines. `beside` runs in its background."""
    lines = [*setup_lines(setup), *([f"{shlex.join(beside)} &"] if beside else [])]
    return ["bash", "-c", "\n".join([*lines, f"exec {shlex.join(command)}"])]
