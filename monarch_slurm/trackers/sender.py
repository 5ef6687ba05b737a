"""Starts and ends a sender's process, and reads what it reports."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping

import psutil

from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.signals import slurm_signals_blocked

OPENED, FAILED = "opened", "failed"
"""The first words of a sender's lines. The run's address or the error follows."""
BUSY, OFFLINE = 75, 76
"""A sender's exit statuses if another process is sending the run, or if W&B is set to offline."""

_DEFAULTS = {
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_DOCKER": "",  # otherwise W&B asks Kubernetes for the name of the image
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # By its own defaults, MLflow takes minutes to report a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}
# These would tie the sender to another run or process, or hide the warnings that it reads.
_IGNORED = (
    "WANDB_FORK_FROM",
    "WANDB_LAUNCH",
    "WANDB_RESUME",
    "WANDB_RESUME_FROM",
    "WANDB_RUN_ID",
    "WANDB_SERVICE",
    "WANDB_SHOW_WARNINGS",
    "WANDB_SILENT",
    "WANDB_SWEEP_ID",
)


class Sender:
    """One process that sends a run to a tracker. No method waits for the tracker."""

    def __init__(self, tracker: str, rundir: RunDir, environment: Mapping[str, str]) -> None:
        """Start the process. Raises OSError if that fails."""
        self.address: str | None = None
        self.error: str | None = None
        self._services: set[psutil.Process] = set()
        # W&B's own files quote its settings, so they stay out of the run directory.
        self._scratch = tempfile.TemporaryDirectory(
            prefix="monarch-slurm-", ignore_cleanup_errors=True
        )
        arguments = [tracker, str(rundir), self._scratch.name, str(os.getpid())]
        inherited = {name: text for name, text in environment.items() if name not in _IGNORED}
        with slurm_signals_blocked():  # it has to outlive them, to send the job's last steps
            self._process = subprocess.Popen(
                [sys.executable, "-m", "monarch_slurm.trackers", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=_DEFAULTS | inherited,
                start_new_session=True,
            )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._output.fileno(), False)

    def poll(self) -> int | None:
        """Update `address` and `error`, and return the exit status if the process has ended."""
        status = self._process.poll()
        for line in (self._output.read() or b"").decode(errors="replace").splitlines():
            kind, _, text = line.partition(" ")
            if kind == OPENED:
                self.address = text
                self._note_services()
            elif kind == FAILED:
                self.error = text.rstrip(".")
        if status == BUSY:
            self.error = "another process is sending this run there"
        elif status and not self.error:
            how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
            self.error = f"the process that sends the curves {how}"
        return status

    def ask_to_end(self) -> None:
        """Have the process send what has been logged so far, and then exit."""
        self._input.close()

    def close(self) -> None:
        """Kill the process and W&B's service, which could still be uploading beside the next."""
        self._note_services()
        for service in self._services:
            with contextlib.suppress(psutil.Error):
                service.kill()
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # it may be stuck in the kernel
            self._process.wait(1)
        self._input.close()
        self._output.close()
        self._scratch.cleanup()

    def _note_services(self) -> None:
        """W&B's service has its own session, so it can be found only while its parent lives."""
        if self._process.returncode is None:
            with contextlib.suppress(psutil.Error):
                self._services.update(psutil.Process(self._process.pid).children(recursive=True))
