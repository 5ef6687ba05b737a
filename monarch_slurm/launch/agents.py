"""Starts a job's agents: through srun in an allocation, or else as local processes."""

import contextlib
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

from monarch_slurm.actor.host import die_with_parent
from monarch_slurm.agent.node_setup import agent_arguments, bound_paths
from monarch_slurm.recipe.schema import Recipe
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.logs import open_log
from monarch_slurm.slurm import container
from monarch_slurm.slurm.command_proxy import new_proxy_address
from monarch_slurm.slurm.srun import after_setup, check_allocation, srun_environment, srun_options


def _srun_commands(
    rundir: RunDir, job_epoch: int, nodes: int, recipe: Recipe
) -> tuple[list[str], list[str]]:
    """The srun command that starts the agents, and a second one or an empty list.

    Pyxis leaves no process outside the container, so the nodes' set-up then needs its own step.
    """
    slurm, agent = recipe.slurm, agent_arguments(rundir, job_epoch)
    check_allocation()
    srun = ["srun", *srun_options(slurm, rundir, nodes)]
    node_setup = [sys.executable, "-u", "-m", "monarch_slurm.agent.node_setup"]
    node_setup += [str(rundir), str(job_epoch)]
    if container.uses_pyxis(slurm):
        address = new_proxy_address()
        options = container.pyxis_options(slurm, bound_paths(StoredRecipe.read(rundir), os.environ))
        inside = [*options, *container.entry_command(slurm, address, agent)]
        return [*srun, "--overlap", *inside], [*srun, "--overlap", *node_setup, address]
    if slurm.container or slurm.node_setup:
        return [*srun, *node_setup], []
    return [*srun, slurm.python or sys.executable, *agent], []


@dataclass
class Agents:
    """The agents' processes, which are out of reach of Ctrl-C and die with this process."""

    processes: list[subprocess.Popen[bytes]]
    has_second_step: bool = False

    @classmethod
    def local(cls, rundir: RunDir, job_epoch: int, nodes: int) -> "Agents":
        """Start one agent on this machine for each simulated node."""
        agent = [sys.executable, *agent_arguments(rundir, job_epoch)]
        processes = []
        for index in range(nodes):
            with open_log(rundir.agent_log(index)) as log:
                process = subprocess.Popen(
                    [*agent, str(index), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            processes.append(process)
        return cls(processes)

    @classmethod
    def on_slurm(
        cls, rundir: RunDir, job_epoch: int, nodes: int, recipe: Recipe, *, set_up: bool
    ) -> "Agents":
        """Start one agent on each node. With `set_up`, the lines of `slurm.setup` run first."""
        srun, beside = _srun_commands(rundir, job_epoch, nodes, recipe)
        command, variables = after_setup(recipe.slurm.setup if set_up else [], srun, beside=beside)
        process = subprocess.Popen(
            command,
            env=srun_environment() | variables,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=partial(die_with_parent, os.getpid(), signal.SIGTERM),
        )
        return cls([process], has_second_step=bool(beside))

    @property
    def returncodes(self) -> list[int | None]:
        return [process.poll() for process in self.processes]

    def end(self) -> None:
        """Send SIGTERM and then SIGKILL, because srun would wait for ever on a lost node."""
        for number, patience in ((signal.SIGTERM, 1), (signal.SIGKILL, None)):
            for process in self.processes:
                with contextlib.suppress(ProcessLookupError):
                    if self.has_second_step:
                        os.killpg(process.pid, number)
                    else:
                        process.send_signal(number)
            for process in self.processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(patience)
