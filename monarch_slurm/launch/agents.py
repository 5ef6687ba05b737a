"""Starts a job's agents: through srun in an allocation, or else as local processes."""

import contextlib
import os
import signal
import subprocess
import sys
from functools import partial

from monarch_slurm.actor.lifeline import die_with_parent
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.step import after_setup, srun_options

_AGENT = ["-u", "-m", "monarch_slurm.agent"]


class Agents:
    """They are in sessions of their own, out of reach of Ctrl-C, and die with this process."""

    def __init__(self, processes: list[subprocess.Popen[bytes]]) -> None:
        self._processes = processes

    @classmethod
    def local(cls, rundir: RunDir, job_epoch: int, nodes: int) -> "Agents":
        processes = []
        for index in range(nodes):
            command = [
                sys.executable,
                *_AGENT,
                str(rundir),
                str(job_epoch),
                str(index),
                str(os.getpid()),
            ]
            with rundir.agent_log(index).open("ab") as log:
                processes.append(
                    subprocess.Popen(
                        command,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
                )
        return cls(processes)

    @classmethod
    def on_slurm(
        cls, rundir: RunDir, job_epoch: int, nodes: int, recipe: Recipe, *, set_up: bool
    ) -> "Agents":
        slurm = recipe.slurm
        agent = [slurm.python or sys.executable, *_AGENT, str(rundir), str(job_epoch)]
        srun = ["srun", *srun_options(slurm, rundir, nodes), *agent]
        process = subprocess.Popen(
            after_setup(slurm.setup if set_up else [], srun),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=partial(die_with_parent, os.getpid(), signal.SIGTERM),
        )
        return cls([process])

    @property
    def returncodes(self) -> list[int | None]:
        return [process.poll() for process in self._processes]

    def end(self) -> None:
        """srun answers SIGTERM by killing its tasks, but waits for ever on a node that is lost."""
        for number, patience in ((signal.SIGTERM, 1), (signal.SIGKILL, None)):
            for process in self._processes:
                process.send_signal(number)
            for process in self._processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(patience)
