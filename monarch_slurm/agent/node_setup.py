"""What srun starts on a node in place of the agent, with `slurm.node_setup` or a container.

`python -m monarch_slurm.agent.node_setup DIR JOB_EPOCH [ADDRESS]` runs the set-up lines. It then
becomes the agent, or stays outside the agent's container to run Slurm's commands for it. With
ADDRESS, another job step has Pyxis start that container.
"""

import contextlib
import logging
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
from monarch_slurm.agent.worker_env import configured_cache_dir, private_folder
from monarch_slurm.errors import InputError
from monarch_slurm.logging_setup import configure_logging
from monarch_slurm.recovery.journal_owner import finish_orphaned_job
from monarch_slurm.run.state import RunState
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

logger = logging.getLogger("monarch_slurm.agent")  # `__name__` is "__main__" under srun

# The agent needs these even under --cleanenv.
_JOB_VARIABLES = re.compile(
    r"(MONARCH_)?SLURMD?_.*|(SQUEUE|SRUN|PMIX?)_.*|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
)
_SHELL_VARIABLES = ("_", "SHLVL", "PWD", "OLDPWD")
_PEER_SECONDS = 10


def agent_arguments(rundir: RunDir, job_epoch: int) -> list[str]:
    """Returns the arguments with which `python` runs an agent."""
    return ["-u", "-m", "monarch_slurm.agent", str(rundir), str(job_epoch)]


def bound_paths(stored: StoredRecipe, environment: Mapping[str, str]) -> list[str]:
    """Returns the host's folders that the run needs inside its container."""
    # In Hugging Face's cache, the files of a model are links into another folder.
    weights = Path(stored.weights).glob("*") if stored.weights else ()
    linked = [str(path.resolve().parent) for path in weights if path.is_symlink()]
    caches = configured_cache_dir(stored.recipe, environment)
    return container.needed_paths(stored.recipe, stored.weights, *linked, caches)


def run_node_setup(lines: Sequence[str]) -> dict[str, str]:
    """Runs the lines in bash, and returns the environment they leave, or raises InputError."""
    if not lines:
        return dict(os.environ)
    with tempfile.TemporaryFile() as output:
        # A file and not a pipe, which a process left in the background would hold open.
        last = f"command -p env -0 >&{output.fileno()}"
        script = "\n".join([*setup_lines(lines, "slurm.node_setup"), last])
        command, variables = bash_running(script)
        status = subprocess.call(command, env=os.environ | variables, pass_fds=[output.fileno()])
        output.seek(0)
        pairs = [os.fsdecode(pair).partition("=") for pair in output.read().split(b"\0")[:-1]]
    if status or not pairs:
        raise InputError("slurm.node_setup failed, or left the shell before its last line.")
    ours = {name: os.environ[name] for name in _SHELL_VARIABLES if name in os.environ}
    return {name: value for name, _, value in pairs if name not in _SHELL_VARIABLES} | ours


class NodeSetup:
    """Prepares one node for its agent, and ends the job with an explanation if that fails."""

    def __init__(self, rundir: RunDir, job_epoch: int, signals: SignalRecorder) -> None:
        self._rundir = rundir
        self._job_epoch = job_epoch
        self._signals = signals
        self._stored = StoredRecipe.read(rundir)
        self._slurm = self._stored.recipe.slurm
        self._agent = agent_arguments(rundir, job_epoch)

    def run_agent(self, pyxis_address: str | None) -> int:
        try:
            environment = run_node_setup(self._slurm.node_setup)
            self._forward_signal()
            if pyxis_address:
                return self._serve_pyxis(_start_proxy(pyxis_address, environment))
            if self._slurm.container:
                return self._run_container(environment)
            python = self._slurm.python or sys.executable
            try:
                os.execvpe(python, [python, *self._agent], environment)
            except OSError as error:
                raise InputError(f"slurm.python: cannot run {python}: {error.strerror}.") from None
        except InputError as error:
            if not self._forward_signal():  # Slurm's signal may be what ended the set-up
                self._end_job(str(error))
            return 1

    def _forward_signal(self) -> bool:
        if is_signalled := self._signals.take() is not None:
            self._rundir.request("vacate", self._job_epoch)
        return is_signalled

    def _serve_pyxis(self, proxy: SlurmProxy) -> int:
        while not proxy.has_agent.wait(5):
            if RunState.read_cached(self._rundir, strict=False).job_epoch != self._job_epoch:
                return 1
        proxy.has_lost_agent.wait()
        return 0

    def _run_container(self, environment: dict[str, str]) -> int:
        paths = bound_paths(self._stored, environment)
        runtime = container.apptainer_command(self._slurm, paths, environment)
        address = new_proxy_address()
        proxy = _start_proxy(address, environment)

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
            folder = private_folder(Path("/tmp")) / "image"
            folder.mkdir(exist_ok=True)
            mounting = with_own_mount(runtime, str(folder), environment)
        status = run(mounting or runtime)
        if self._forward_signal():
            return status
        if mounting and not proxy.has_agent.is_set():
            logger.warning(
                "Leaving the image to the runtime. A signal may now end it before the save."
            )
            status = run(runtime)
        job = SlurmJob.from_environment()
        # In a later job the image has worked before, so the fault is this node's.
        is_first_job = job and not job.restart_count and IS_SUCCESSOR not in os.environ
        if is_first_job and (status == LACKS_PACKAGES or not proxy.has_agent.is_set()):
            raise InputError(
                f"slurm.container did not start: {runtime[0]} {describe_exit(status)}. Check the "
                "image, slurm.container_args, and that slurm.python names its Python."
            )
        return status

    def _end_job(self, problem: str) -> None:
        """Ends the job. The run fails too, unless the set-up failed on this node alone."""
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
        """Whether the set-up failed here alone. Other nodes get a moment to fail too."""
        job, folder = SlurmJob.from_environment(), self._rundir.setup_failures(self._job_epoch)
        deadline = time.monotonic() + (_PEER_SECONDS if job and job.nodes > 1 else 0)
        with contextlib.suppress(OSError):
            folder.mkdir(exist_ok=True)
            (folder / node).touch()
            while len(os.listdir(folder)) == 1 and time.monotonic() < deadline:
                time.sleep(0.2)
            return len(os.listdir(folder)) == 1
        return True


def _start_proxy(address: str, environment: Mapping[str, str]) -> SlurmProxy:
    job = {name: value for name, value in os.environ.items() if _JOB_VARIABLES.fullmatch(name)}
    pairs = {name: (os.getenv(name), environment.get(name)) for name in {*os.environ, *environment}}
    exported = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    welcome = {"job": job, "exported": exported, "python_path": environment.get("PYTHONPATH")}
    return SlurmProxy(address, commands.call, welcome)


def main(directory: str, job_epoch: str, pyxis_address: str | None = None) -> int:
    """Sets this node up and runs its agent. Returns the exit status."""
    signals, rundir = SignalRecorder(SLURM_SIGNALS), RunDir(directory)
    die_with_parent(os.getppid())
    CrashReporter(rundir, int(job_epoch), "agent", int(os.getenv("SLURM_PROCID", 0))).install()
    return NodeSetup(rundir, int(job_epoch), signals).run_agent(pyxis_address)


if __name__ == "__main__":
    ignore_output_errors()
    configure_logging()
    sys.exit(main(*sys.argv[1:]))
