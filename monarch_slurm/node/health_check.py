"""The quick check of a node before it trains. It looks only for faults that make a node useless."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from monarch_slurm.actor.host import describe_exit
from monarch_slurm.node.versions import torch_build
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rocm.visibility import worker_variables
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.outage import why_unusable
from monarch_slurm.slurm.signals import SLURM_SIGNALS

KFD = Path("/dev/kfd")
GPU_SECONDS = 300
"""The longest that `quick_check` waits for the GPUs, and for torch from a busy file server."""


def quick_check(recipe: Recipe, environment: Mapping[str, str] | None = None) -> str | None:
    """Returns why this node is unfit, or None. It uses no GPU and no torch in this process.

    `environment` is that of the workers. By default it is this process's, with the recipe's `env`.
    """
    assert recipe.run.dir
    return directory_problem(RunDir(recipe.run.dir)) or _gpu_problem(recipe, environment)


def directory_problem(rundir: RunDir) -> str | None:
    """Returns why this node cannot use the run directory, or None."""
    if not os.path.isdir(rundir.journal):
        return f"it does not see the run directory {rundir}"
    if reason := why_unusable(rundir):
        return f"it cannot write to the run directory {rundir}: {reason}"
    return None


def kfd_problem(kfd: Path = KFD) -> str | None:
    """Returns why this user cannot open the AMD GPU driver's device, or None."""
    if not os.path.exists(kfd):
        return f"it has no {kfd}"
    if not os.access(kfd, os.R_OK | os.W_OK):  # open() would register this process with the GPUs
        return f"this user may not open {kfd}"
    return None


def _gpu_problem(recipe: Recipe, environment: Mapping[str, str] | None) -> str | None:
    build = None if recipe.cluster.device == "cpu" else torch_build()
    if build is None or build.is_cpu_only:  # not this node's fault; the controller reports it
        return None
    granted = os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
    is_required = recipe.cluster.device == "gpu" or granted
    if build.hip and (problem := kfd_problem()):
        return problem if is_required else None
    if environment is None:
        environment = worker_variables(os.environ, recipe.env, rocm=bool(build.hip))
    return multiply_on_gpus(environment)


def multiply_on_gpus(environment: Mapping[str, str], seconds: float = GPU_SECONDS) -> str | None:
    """Tests every GPU from a child process, since a bad GPU aborts or freezes whoever uses it."""
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "monarch_slurm.node.gpu_probe", str(os.getpid())],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the driver
                process.wait(1)
            return f"a matrix multiply on its GPUs did not end in {seconds:g} s"
        output.seek(0)
        text = output.read().decode(errors="replace")
    if found := re.search(r"^verdicts: (.*)", text, re.MULTILINE):
        return judge_gpus(json.loads(found[1]))
    if -process.returncode in SLURM_SIGNALS:  # the job is ending, which says nothing of the node
        return None
    last_lines = " ".join(text.strip().splitlines()[-3:])[-500:]
    return f"a matrix multiply on its GPUs {describe_exit(process.returncode)}: {last_lines}"


def judge_gpus(verdicts: list[str | None]) -> str | None:
    """Joins the GPUs' faults into one message. The controller checks the number of GPUs."""
    faults = [f"GPU {index}: {fault}" for index, fault in enumerate(verdicts) if fault]
    return "; ".join(faults) or None
