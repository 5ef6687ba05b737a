"""The agent's process: `python -m monarch_slurm.agent DIR JOB_EPOCH [NODE LAUNCHER_PID]`.

Under srun the node's number is that of the task. Node 0 also starts the first controller.
"""

import logging
import os
import sys
import threading
import time

from monarch_slurm.logging_setup import configure_logging
from monarch_slurm.rundir import RunDir
from monarch_slurm.rundir.crashes import CrashReporter
from monarch_slurm.rundir.logs import ignore_output_errors
from monarch_slurm.slurm.command_proxy import PROXY_VARIABLE
from monarch_slurm.slurm.container_main import LACKS_PACKAGES, missing_packages
from monarch_slurm.slurm.signals import SLURM_SIGNALS, SignalRecorder


def _forward_signal(signals: SignalRecorder, rundir: RunDir, job_epoch: int) -> None:
    """Forwards Slurm's signal, which may reach only this node or come before the controller."""
    while not signals.take():
        time.sleep(0.2)
    rundir.request("vacate", job_epoch)


def main(directory: str, epoch: str, *local: str) -> None:
    """Runs the agent. `local` holds the node's number and the launcher's pid outside Slurm."""
    signals, rundir, parent = SignalRecorder(SLURM_SIGNALS), RunDir(directory), os.getppid()
    job_epoch, node = int(epoch), int(local[0] if local else os.environ["SLURM_PROCID"])
    reporter = CrashReporter(rundir, job_epoch, "agent", node)
    reporter.install()
    # Imported only now, so that a failure to import is reported too.
    from monarch_slurm.actor.host import die_with_parent, gc_frozen

    die_with_parent(int(local[1]) if local else parent)
    from monarch_slurm.agent.takeover import start_controller
    from monarch_slurm.node.versions import require_supported_torch

    if PROXY_VARIABLE in os.environ and (missing := missing_packages()):
        logging.getLogger(__package__).error(
            f"{sys.executable} in the image lacks {', '.join(missing)}. Install monarch-slurm's "
            "dependencies there, or name a virtual environment that has them in slurm.python."
        )
        os._exit(LACKS_PACKAGES)
    require_supported_torch()
    controller = start_controller(rundir, job_epoch) if node == 0 else None
    threading.Thread(target=_forward_signal, args=(signals, rundir, job_epoch), daemon=True).start()
    inherited = dict(os.environ)
    # torch would print a native stack trace whenever the controller closes its store.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # These imports load torch, which takes seconds, so the controller was started first.
    with gc_frozen():
        from monarch_slurm.agent.agent import Agent
        from monarch_slurm.agent.worker_env import cache_variables
        from monarch_slurm.run.stored_recipe import StoredRecipe

    inherited |= cache_variables(StoredRecipe.read(rundir).recipe, inherited)
    Agent(rundir, job_epoch, node, controller, inherited, reporter).serve()


if __name__ == "__main__":
    ignore_output_errors()
    configure_logging()
    main(*sys.argv[1:])
    os._exit(0)  # threads that wait inside the store would abort a normal exit
