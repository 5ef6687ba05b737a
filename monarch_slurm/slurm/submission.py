"""Queues a run's job through submitit."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from monarch_slurm.errors import InputError, SlurmError
from monarch_slurm.rundir import RunDir, make_private
from monarch_slurm.slurm import commands


class JobRefusedError(InputError):
    """sbatch refused a job. `reason` quotes Slurm, and `fix` says what to change."""

    def __init__(self, reason: str, fix: str) -> None:
        super().__init__(reason, fix)
        self.reason, self.fix = reason, fix

    def __str__(self) -> str:
        return f"{self.reason}\n{self.fix}"


class Submission(submitit.SlurmExecutor):
    """Submits a finished script, and no pickled function.

    submitit's own script adds directives that some sites refuse, and its job wrapper swallows
    SIGTERM and requeues jobs that were cancelled.
    """

    def __init__(
        self, rundir: RunDir, script: str, options: dict[str, str | bool], flags: Sequence[str] = ()
    ) -> None:
        """`flags` go on sbatch's command line, and so do not pass to a successor."""
        if not (shutil.which("sbatch") and shutil.which("srun")):
            raise InputError(
                "Slurm's sbatch and srun are not on PATH. Submit from a login node, or train on "
                "this machine with `monarch-slurm run`."
            )
        if re.search("%[jtAa]", str(rundir)):
            raise InputError("submitit cannot use a path with %j, %t, %A or %a. Change run.dir.")
        super().__init__(rundir.slurm)
        self._rundir = rundir
        self._script = script
        self._flags = flags
        # A variable such as SBATCH_PARTITION would override the script's own directive.
        names = {"time": "TIMELIMIT", "requeue": "NO_REQUEUE"}
        beaten = {f"SBATCH_{names.get(name, name).upper().replace('-', '_')}" for name in options}
        self._environment = {
            name: value
            for name, value in commands.environment_without_job().items()
            if name not in beaten
        }

    def check(self) -> None:
        """Asks Slurm whether it could ever run the job, and raises JobRefusedError if not."""
        try:
            commands.call(
                ["sbatch", "--test-only", *self._flags], stdin=self._script, env=self._environment
            )
        except SlurmError as error:
            if not re.search("not available now|Required node not available|busy", str(error)):
                raise _refusal(error) from None

    def queue(self) -> str:
        """Submits the job and returns its id. The script is kept in the run directory."""
        self._rundir.create_slurm_folder()
        try:
            return self._submit_command(self._script).job_id
        except FailedJobError as error:
            raise _refusal(error) from None
        except FailedSubmissionError:
            raise SlurmError(
                "sbatch did not print `Submitted batch job N`, so the job's id is unknown. If "
                "squeue shows the job, cancel it; then start the run from an sbatch file."
            ) from None

    def _make_submission_file_text(self, command: str, uid: str) -> str:
        return command

    def _make_submission_command(self, submission_file_path: Path) -> list[str]:
        make_private(submission_file_path)
        unset = [f"--unset={name}" for name in os.environ if name not in self._environment]
        return ["env", *unset, "sbatch", *self._flags, str(submission_file_path)]


def _refusal(error: Exception) -> JobRefusedError:
    if "job array" in str(error):
        return JobRefusedError(
            f"Slurm refused the sweep:\n{error}",
            "Keep its size within the MaxArraySize that `scontrol show config` gives.",
        )
    return JobRefusedError(
        f"Slurm refused the job:\n{error}",
        "Check the slurm and cluster keys; `submit --dry-run` prints the script.",
    )
