"""The controller's process: `python -m monarch_slurm.controller DIR JOB_EPOCH AGENT_PID`.

After a takeover, further arguments give the journal's epoch, the listen address and the live nodes.
"""

import logging
import os
import sys

from monarch_slurm.logging_setup import configure_logging
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.crashes import CrashReporter
from monarch_slurm.rundir.journal import DeposedError
from monarch_slurm.rundir.logs import ignore_output_errors
from monarch_slurm.slurm.signals import SLURM_SIGNALS, SignalRecorder


def main(directory: str, job_epoch: str, agent_pid: str, *takeover: str) -> None:
    """Note signals and report crashes from the start, and then run the controller."""
    signals, rundir = SignalRecorder(SLURM_SIGNALS), RunDir(directory)
    CrashReporter(rundir, int(job_epoch), "controller").install()
    # Imported only now, so that a failure to import is reported too.
    from monarch_slurm.actor.host import die_with_parent

    die_with_parent(int(agent_pid))
    from monarch_slurm.controller.startup import control

    try:
        control(rundir, int(job_epoch), [*takeover], signals)
    except DeposedError as deposed:
        logging.getLogger(__package__).warning("%s", deposed)


if __name__ == "__main__":
    ignore_output_errors()
    configure_logging()
    main(*sys.argv[1:])
    os._exit(0)  # threads that wait inside the store would abort a normal exit
