"""Makes this node the head."""

import os
import subprocess
import sys

from monarch_slurm.report.streams import open_log
from monarch_slurm.rundir import RunDir
from monarch_slurm.slurm.signals import slurm_signals_blocked


def start_controller(rundir: RunDir, job_epoch: int, *takeover: str) -> subprocess.Popen[bytes]:
    """Call it on the main thread, with which the controller dies."""
    command = [sys.executable, "-u", "-m", "monarch_slurm.controller"]
    command += [str(rundir), str(job_epoch), str(os.getpid()), *takeover]
    with slurm_signals_blocked(), open_log(rundir.controller_log) as log:
        return subprocess.Popen(command, stdout=log, stderr=log)
