"""What srun starts on a node in place of the agent, with `slurm.node_setup` or a container.

`python -m monarch_slurm.agent.node_setup DIR JOB_EPOCH [ADDRESS]`. It sets the node up, and then
becomes the agent, or stays outside the agent's container as its go-between. With ADDRESS, another
step has Pyxis start that container.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from monarch_slurm.actor.host import describe_exit, die_with_parent
from monarch_slurm.agent.worker_env import chosen_folder, private_folder
from monarch_slurm.errors import InputError
from monarch_slurm.recovery.journal_owner import finish_orphaned_job
from monarch_slurm.run.state import Digest, RunState
from monarch_slurm.run.stored_recipe import StoredRecipe
from monarch_slurm.rundir import RunDir, events
from monarch_slurm.rundir.crashes import CrashReporter
from monarch_slurm.rundir.logs import ignore_output_errors, tail
from monarch_slurm.slurm import commands, container
from monarch_slurm.slurm.command_proxy import SlurmProxy, new_proxy_address
from monarch_slurm.slurm.container_main import LACKS_PACKAGES
from monarch_slurm.slurm.image_mount import with_own_mount
from monarch_slurm.slurm.job import IS_SUCCESSOR, SlurmJob
from monarch_slurm.slurm.sbatch import bash_running, setup_lines
from monarch_slurm.slurm.signals import SLURM_SIGNALS, SignalRecorder, slurm_signals_blocked

# The agent needs these even under --cleanenv.
_OF_THE_JOB = re.compile(
    r"(MONARCH_)?SLURMD?_.*|(SQUEUE|SRUN|PMIX?)_.*|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
_OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")
_PEER_SECONDS = 10


def agent_arguments(rundir: RunDir, job_epoch: int) -> list[str]:
    """For the interpreter."""
    return ["-u", "-m", "monarch_slurm.agent", str(rundir), str(job_epoch)]


def bound_paths(stored: StoredRecipe, environment: Mapping[str, str]) -> list[str]:
    weights = [stored.weights, *container.link_targets(stored.weights)]
    caches = chosen_folder(stored.recipe, environment)
    return container.needed_paths(stored.recipe, *weights, caches)


def run_node_setup(lines: Sequence[str]) -> dict[str, str]:
    """The environment that they leave. Raises InputError if one fails."""
    if not lines:
        return dict(os.environ)
    with tempfile.TemporaryFile() as kept:
        # A file and not a pipe, which a process left in the background would hold open.
        last = f"command -p env -0 >&{kept.fileno()}"
        script = "\n".join([*setup_lines(lines, "slurm.node_setup"), last])
        command, variables = bash_running(script)
        status = subprocess.call(command, env=os.environ | variables, pass_fds=[kept.fileno()])
        kept.seek(0)
        pairs = [os.fsdecode(pair).partition("=") for pair in kept.read().split(b"\0")[:-1]]
    if status or not pairs:
        raise InputError("slurm.node_setup failed, or left the shell before its last line.")
    ours = {name: os.environ[name] for name in _OF_THE_SHELL if name in os.environ}
    return {name: value for name, _, value in pairs if name not in _OF_THE_SHELL} | ours


class NodeSetup:
    def __init__(self, rundir: RunDir, job_epoch: int, signals: SignalRecorder) -> None:
        self._rundir = rundir
        self._job_epoch = job_epoch
        self._signals = signals
        self._stored = StoredRecipe.read(rundir)
        self._slurm = self._stored.recipe.slurm
        self._agent = agent_arguments(rundir, job_epoch)

    def keep(self, pyxis_address: str | None) -> int:
        """Returns the exit status."""
        try:
            environment = run_node_setup(self._slurm.node_setup)
            self._pass_on_signal()
            if pyxis_address:
                return self._serve_pyxis(_go_between(pyxis_address, environment))
            if self._slurm.container:
                return self._run_container(environment)
            python = self._slurm.python or sys.executable
            try:
                os.execvpe(python, [python, *self._agent], environment)
            except OSError as error:
                raise InputError(f"slurm.python: cannot run {python}: {error.strerror}.") from None
        except InputError as error:
            if not self._pass_on_signal():  # or else that is what ended it
                self._end_job(str(error))
            return 1

    def _pass_on_signal(self) -> bool:
        if is_signalled := self._signals.take() is not None:
            self._rundir.request("vacate", self._job_epoch)
        return is_signalled

    def _serve_pyxis(self, between: SlurmProxy) -> int:
        while not between.has_agent.wait(5):
            if Digest.read(self._rundir).history.job_epoch != self._job_epoch:
                return 1
        between.has_lost_agent.wait()
        return 0

    def _run_container(self, environment: dict[str, str]) -> int:
        paths = bound_paths(self._stored, environment)
        runtime = container.apptainer_command(self._slurm, paths, environment)
        address = new_proxy_address()
        between = _go_between(address, environment)

        def run(command: list[str]) -> int:
            with slurm_signals_blocked():
                process = subprocess.Popen(
                    [*command, *container.entry_command(self._slurm, address, self._agent)],
                    env=environment,
                    preexec_fn=partial(die_with_parent, os.getpid()),
                )
            return process.wait()

        mounting = None
        with contextlib.suppress(OSError):
            # Jobs can share the empty folder, as each mounts in a namespace of its own.
            (folder := private_folder(Path("/tmp")) / "image").mkdir(exist_ok=True)
            mounting = with_own_mount(runtime, str(folder), environment)
        status = run(mounting or runtime)
        if self._pass_on_signal():
            return status
        if mounting and not between.has_agent.is_set():
            print("Leaving the image to the runtime. A signal may now end it before the save.")
            status = run(runtime)
        job = SlurmJob.from_environment()
        # In a later job the image has worked before, so the fault is this node's.
        is_first_job = job and not job.restart_count and IS_SUCCESSOR not in os.environ
        if is_first_job and (status == LACKS_PACKAGES or not between.has_agent.is_set()):
            raise InputError(
                f"slurm.container did not start: {runtime[0]} {describe_exit(status)}. Check the "
                "image, slurm.container_args, and that slurm.python names its Python."
            )
        return status

    def _end_job(self, problem: str) -> None:
        """A requeue would only meet the same, unless the fault is this node's alone."""
        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        log = self._rundir.agent_log(int(os.environ.get("SLURM_PROCID", 0)))
        cause = events.Aborted(
            error=f"On {node}, {problem}{tail(log)}",
            host=node if self._is_only_failure(node) else None,
        )
        for _ in range(5):  # the controller may claim the journal at the same moment
            finish_orphaned_job(
                self._rundir,
                self._job_epoch,
                self._stored.recipe,
                SlurmJob.from_environment(),
                cause,
            )
            if RunState.read(self._rundir).job_epoch != self._job_epoch:
                return

    def _is_only_failure(self, node: str) -> bool:
        """Gives the job's other nodes a moment to fail too."""
        job, folder = SlurmJob.from_environment(), self._rundir.setup_failures(self._job_epoch)
        deadline = time.monotonic() + (_PEER_SECONDS if job and job.nodes > 1 else 0)
        with contextlib.suppress(OSError):
            folder.mkdir(exist_ok=True)
            (folder / node).touch()
            while len(os.listdir(folder)) == 1 and time.monotonic() < deadline:
                time.sleep(0.2)
            return len(os.listdir(folder)) == 1
        return True


def _go_between(address: str, environment: Mapping[str, str]) -> SlurmProxy:
    job = {name: value for name, value in os.environ.items() if _OF_THE_JOB.fullmatch(name)}
    pairs = {name: (os.getenv(name), environment.get(name)) for name in {*os.environ, *environment}}
    exported = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    welcome = {"job": job, "exported": exported, "python_path": environment.get("PYTHONPATH")}
    return SlurmProxy(address, commands.call, welcome)


if __name__ == "__main__":
    ignore_output_errors()
    noted = SignalRecorder(SLURM_SIGNALS)
    die_with_parent(os.getppid())
    directory, epoch, *given = sys.argv[1:]
    number = int(os.environ.get("SLURM_PROCID", 0))
    CrashReporter(RunDir(directory), int(epoch), "agent", number).install()
    sys.exit(NodeSetup(RunDir(directory), int(epoch), noted).keep(given[0] if given else None))
